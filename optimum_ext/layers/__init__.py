"""Small modules around kernels and cache writes.

The FP8 quantizer finds them by class name and replaces them, so their names and signatures are its contract. Parents
look them up at call time, under the attribute names that optimum-habana's measurement files use.
"""
