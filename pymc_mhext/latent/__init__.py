"""Arrays of latent variables: what their structure allows, and the warm-up that uses it."""
