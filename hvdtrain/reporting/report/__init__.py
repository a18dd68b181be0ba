"""`hvdtrain report`: reads runs back from their folders, and compares them in a table and on a page."""
