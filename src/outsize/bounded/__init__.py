"""bounded"""
