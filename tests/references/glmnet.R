source("common.R")
suppressMessages(library(glmnet))

table <- read_table("pairs")
x <- as.matrix(table[setdiff(names(table), c("y", "study"))])
lambdas <- c(0.15, 0.1, 0.05, 0.02, 0.01)
fit <- glmnet(x, table$y, "binomial", lambda = lambdas, control = list(thresh = 1e-20))

point <- function(k) {
  coefficients <- coef(fit)[, k]
  list(loglik = -deviance(fit)[k] / 2, coefficients = as.list(coefficients[coefficients != 0]))
}

write_cases(
  "glmnet", "glmnet", "The logistic lasso on the table of pairs, by lambda, with thresh=1e-20.",
  setNames(lapply(seq_along(lambdas), point), lambdas)
)
