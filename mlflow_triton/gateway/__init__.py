"""A stateless HTTP front that takes MLflow's, MLServer's and OpenAI's requests, and can do nothing but predict."""

from .server import serve

__all__ = ["serve"]
