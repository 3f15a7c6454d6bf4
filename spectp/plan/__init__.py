"""A plan as data: its entries, its file and its table."""
