"""Exact inference in O(n) on one column of times, by a Kalman filter and smoother written as parallel scans."""
