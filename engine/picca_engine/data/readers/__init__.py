"""One reader for each layout. A reader returns None for a path that is not in its layout."""
