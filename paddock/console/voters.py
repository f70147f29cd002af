"""The admin's page of screened voters and imports."""

from fastapi import APIRouter

router = APIRouter()
