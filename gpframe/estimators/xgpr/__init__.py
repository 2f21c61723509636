"""xGPR's calls, as thin fronts on gpframe's estimators with the features solver."""
