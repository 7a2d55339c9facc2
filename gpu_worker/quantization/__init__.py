"""Weight formats. Each is a `LinearMethod`, which loads a layer's matrices and multiplies them."""
