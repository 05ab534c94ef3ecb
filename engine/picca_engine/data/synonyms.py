"""Words that may stand for each other in prompts and captions."""

_GROUPS = """
photo picture image photograph shot
a one some
the this that
of showing depicting
good nice fine clear
blurry fuzzy unfocused
small little tiny
large big huge
cropped trimmed clipped
bright sunny well-lit
dark dim shadowy
close-up detailed zoomed
scene view setting
in inside within
on atop upon
near beside by
man guy gentleman
woman lady
child kid youngster
people persons folks
group bunch crowd
several many multiple
street road
building structure
house home
car automobile
field meadow
sitting seated resting
walking strolling
running sprinting racing
holding carrying
looking gazing staring
"""
SYNONYMS = {
    word: tuple(other for other in group if other != word)
    for group in map(str.split, _GROUPS.splitlines())
    for word in group
}
