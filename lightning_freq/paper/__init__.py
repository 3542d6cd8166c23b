"""The figures and claims of Zhang, Luo, Shen and Wang (IJCAI 2024), here called the paper.

Each of the four studies has a module with a function `draw`. docs/claims.md gives the methods.
"""
