"""The scikit-learn estimator. No other part of streampca imports scikit-learn."""

from streampca.estimator.pca import StreamingPCA, load

__all__ = ["StreamingPCA", "load"]
