"""Text, tables and charts as lines of styled spans. Pure functions, with no widgets."""
