"""The compiled product: shift, pack, multiply and add a block of rows in one trip through memory.

`shape` says what is compiled, `code` writes it as LLVM's portable vectors, with the help of
`builder`, and `compiler` turns that into a function for this processor. Only the last three load
llvmlite. docs/method.md explains the order of the additions, on which the rounding estimate rests.
"""
