"""The board of kept replies."""

from fastapi import APIRouter

router = APIRouter()
