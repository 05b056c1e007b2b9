"""Examines an install. Only `probes`, which runs in workers, imports torch: that import may be what crashes."""
