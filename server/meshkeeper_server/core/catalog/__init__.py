"""What users define: meshes and templates, and the quotas on them."""
