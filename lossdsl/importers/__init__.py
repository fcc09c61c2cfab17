"""Specs made from other trainers' configs."""
