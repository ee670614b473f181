"""Accuracy and recall under attack, certificates, and the report."""
