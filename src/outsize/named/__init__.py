"""named"""
