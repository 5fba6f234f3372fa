"""The functions behind the stores in this folder."""

from gateway import SkillResult


def stamp(request):
    return f"{request.content}, stamped"


def book(request):
    return f"Booked {request.content}" if request.task_id else SkillResult("Which day?", state="input-required")
