"""Tables on the server: drafting and reading a schema, and scoring new rows."""
