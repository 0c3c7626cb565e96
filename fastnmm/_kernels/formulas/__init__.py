"""The formulas, as functions of values. They address no memory, so that one copy serves every processor."""
