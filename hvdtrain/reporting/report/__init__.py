"""`hvdtrain report`: runs read back from their folders, compared in a table and on a page."""
