"""The one path from a file to records: `opening` asks `detect` for the format, that format's module
gives a `Table` of records, and `columns` finds in it what a command declares."""
