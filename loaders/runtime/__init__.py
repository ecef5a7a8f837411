"""Runs a pass on threads, worker processes and devices, and finds this process's rank."""
