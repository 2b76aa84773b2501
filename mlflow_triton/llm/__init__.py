"""Chat models, agents and other language models in OpenAI's forms, for the gateway and for MLflow's evaluation."""

from .calls import LanguageModel
from .tasks import Task, task_of

__all__ = ["LanguageModel", "Task", "task_of"]
