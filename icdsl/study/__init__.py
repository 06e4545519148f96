"""One question, asked at many points."""
