"""`gpuward doctor`: checks a set-up without changing it or disturbing a running bot."""
