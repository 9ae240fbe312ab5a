"""One reader for each layout or file format."""
