import gpframe as gp

test_conformance = gp.testing.kernel_tests("Multiquadric", "Multiquadric(ard=True)")
