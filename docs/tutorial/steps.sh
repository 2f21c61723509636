python -m pip install ./multiquadric pytest
gpframe kernels Multiquadric
gpframe check Multiquadric
python -m pytest multiquadric
