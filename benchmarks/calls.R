# How each R package fits a model. Each function is timed whole, from the table to standard errors.

result <- function(fit, uncertainty = vcov(fit), other_likelihood = NULL) {
  force(uncertainty)
  list(loglik = as.numeric(logLik(fit)), other_likelihood = other_likelihood)
}

formula_of <- function(model, ...) as.formula(paste(c(model$fixed, unlist(model$random), ...), collapse = " + "))
residual_of <- function(model) if (is.null(model$residual)) "independent" else sub("\\(.*", "", model$residual)

# The variant `laplace` takes one node.
fit_lme4 <- function(model, data, variant) {
  stopifnot(is.null(model$residual))
  if (model$family == "gaussian") {
    control <- lmerControl(calc.derivs = FALSE)
    return(result(lmer(formula_of(model), data, REML = model$method == "reml", control = control)))
  }
  nodes <- if (variant == "laplace") 1 else model$nodes
  fit <- glmer(formula_of(model), data, model$family, nAGQ = nodes, control = glmerControl(calc.derivs = FALSE))
  result(fit, other_likelihood = if (nodes != model$nodes) "Laplace")
}

fit_nlme <- function(model, data, variant) {
  fixed <- as.formula(model$fixed)
  method <- toupper(model$method)
  if (residual_of(model) == "unstructured") {
    return(result(gls(fixed, data, corSymm(form = ~ as.integer(visit) | subject), varIdent(form = ~ 1 | visit),
      method = method, control = glsControl(apVar = FALSE)
    )))
  }
  stopifnot(length(model$random) == 1)
  random <- as.formula(sub("^\\((.*)\\)$", "~ \\1", model$random))
  correlation <- if (residual_of(model) == "spatial_power") corCAR1(form = ~ time | subject)
  control <- lmeControl(apVar = FALSE, maxIter = 200, msMaxIter = 200)
  result(lme(fixed, data, random, correlation, method = method, control = control))
}

fit_glmmTMB <- function(model, data, variant) {
  # It writes a residual structure as a random term; ou() takes a column per distinct time in the whole data set.
  term <- switch(residual_of(model), unstructured = "us(visit + 0 | subject)", spatial_power = "ou(at + 0 | subject)")
  if (residual_of(model) == "spatial_power") data$at <- numFactor(data$time)
  if (model$dataset == "latent") {
    data$day <- factor(data$day)
    model$random <- "ar1(day + 0 | subject)"
  }
  family <- if (model$family == "negative_binomial") "nbinom2" else model$family
  zeros <- if (is.null(model$zero_inflation)) ~0 else as.formula(model$zero_inflation)
  fit <- glmmTMB(formula_of(model, term), data, family, zeros,
    dispformula = if (is.null(term)) ~1 else ~0, REML = model$method == "reml"
  )
  result(fit, other_likelihood = if (isTRUE(model$nodes > 1)) "Laplace")
}

fit_ordinal <- function(model, data, variant) {
  data$y <- factor(data$y, ordered = TRUE)
  result(clmm(formula_of(model), data = data, nAGQ = model$nodes))
}

# The variants `satterthwaite`, `kr` and `kr-linear` add the table of coefficients.
fit_mmrm <- function(model, data, variant) {
  stopifnot(residual_of(model) == "unstructured")
  formula <- formula_of(model, "us(visit | subject)")
  reml <- model$method == "reml"
  fit <- switch(variant,
    kr = mmrm(formula, data, reml = reml, method = "Kenward-Roger"),
    `kr-linear` = mmrm(formula, data, reml = reml, method = "Kenward-Roger", vcov = "Kenward-Roger-Linear"),
    mmrm(formula, data, reml = reml)
  )
  result(fit, if (variant == "") vcov(fit) else coef(summary(fit)))
}
