from attn_core.testing import conformance_test

test_conformance = conformance_test("example.sdpa")
