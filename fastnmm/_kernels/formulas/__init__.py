"""The formulas, as functions of values. They address no memory, so that one copy serves every processor.

A formula takes an element's value, then its operands, then any constants. Its values are annotated as numbers, which
is what a GPU's thread gives it. A CPU gives it vectors of them, so it is written with arithmetic, comparisons and
`primitives`, and does not branch on a value. A `scalar_formula` may branch, and gets numbers everywhere.

A formula calls other formulas by their bare names, since that is how a back end finds them.
"""
