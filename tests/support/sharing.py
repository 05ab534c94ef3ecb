"""Work whose result is the same in every run of a test session, done once."""

from functools import cache

# Most of a run's objects are gone before so many more are made, and no collection need look at them.
GC_THRESHOLD = 20_000


@cache
def share_between_runs():
    """Each model still gets a tokenizer of its own, but reading the vocabulary is a sixth of a tiny run."""
    from open_clip import SimpleTokenizer

    from picca_engine.process import provenance

    build, built = SimpleTokenizer.__init__, {}

    def build_once(tokenizer, *arguments, **options):
        key = repr((arguments, sorted(options.items())))
        if key not in built:
            build(tokenizer, *arguments, **options)
            built[key] = dict(vars(tokenizer))
        vars(tokenizer).update(built[key])

    SimpleTokenizer.__init__ = build_once
    provenance.version = cache(provenance.version)
