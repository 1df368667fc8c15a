"""Runs a sweep on Google Cloud TPUs, through the gcloud command."""
