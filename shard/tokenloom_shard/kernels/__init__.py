"""The operations of a model, in plain torch and in faster forms behind the same interface.

`reference` has the interface, `Kernels`, and says what each operation means. `cpu` implements it with the C in c/, and
`gpu` with the kernels in triton/. What they take is in `operands`, `batch`, `kv_cache` and `codes`. At start-up,
`selection` picks one implementation, and `check` compares it with torch on the `cases` that the model names.
"""
