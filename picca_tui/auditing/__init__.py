"""The audit as the command sees it: what was asked for, and what was found."""
