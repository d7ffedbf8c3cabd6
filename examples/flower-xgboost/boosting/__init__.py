"""Breast cancer diagnosis, trained with Flower and XGBoost."""
