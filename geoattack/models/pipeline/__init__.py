"""Fitted pyRiemann and scikit-learn pipelines as differentiable layers. `converters.estimators` builds them."""
