"""Exact inference in O(n) on one column of times, by a Kalman filter and smoother that are written as parallel scans."""
