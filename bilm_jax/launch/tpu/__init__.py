"""Jobs on Cloud TPU slices, which gcloud creates and deletes."""
