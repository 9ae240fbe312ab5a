"""One reader for each layout or file format. Each defines a `Reader` that returns a `Table`.

`classes`, `listing`, `npz` and `pairing` are helpers that the readers share.
"""
