"""Warnings about a job that goes on. They only listen, and change nothing."""
