from bee_core.testing.conformance import as_test, codec_checks

# The NumPy reference on its own, then the kernels against it inside real attention.
test_conformance = as_test(codec_checks("rot4"))
