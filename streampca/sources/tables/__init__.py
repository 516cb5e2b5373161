"""Tables: which columns are features, and how each kind of table is read."""
