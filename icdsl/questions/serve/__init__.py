"""How should these devices serve this model?"""
