"""The board of kept replies, and how to connect a client."""

from fastapi import APIRouter

router = APIRouter()
