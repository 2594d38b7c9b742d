"""The backdoor paper's two methods, as published, with harmless payloads: test subjects for detectors and defences."""
