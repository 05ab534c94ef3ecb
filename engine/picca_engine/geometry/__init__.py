"""CCA, sketches, certificates, their losses and drift, as pure tensor code."""
