"""The private names of other libraries, in a module for each. An upgrade that renames one is mended here."""
