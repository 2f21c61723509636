"""Joint posteriors of many small sets of rows at once, for every member of an ensemble."""
