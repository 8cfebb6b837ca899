BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('a8f7c2d654e9');
CREATE TABLE "assessments" (
	assessment_id VARCHAR(50) NOT NULL, 
	trace_id VARCHAR(50) NOT NULL, 
	name VARCHAR(250) NOT NULL, 
	assessment_type VARCHAR(20) NOT NULL, 
	value TEXT NOT NULL, 
	error TEXT, 
	created_timestamp BIGINT NOT NULL, 
	last_updated_timestamp BIGINT NOT NULL, 
	source_type VARCHAR(50) NOT NULL, 
	source_id VARCHAR(250), 
	run_id VARCHAR(32), 
	span_id VARCHAR(50), 
	rationale TEXT, 
	overrides VARCHAR(50), 
	valid BOOLEAN NOT NULL, 
	assessment_metadata TEXT, 
	experiment_id INTEGER, 
	trace_timestamp_ms BIGINT, 
	aggregate_value FLOAT, 
	is_numeric_value BOOLEAN DEFAULT 0 NOT NULL, 
	CONSTRAINT assessments_pk PRIMARY KEY (assessment_id), 
	CONSTRAINT fk_assessments_trace_id FOREIGN KEY(trace_id) REFERENCES trace_info (request_id) ON DELETE CASCADE
);
CREATE TABLE budget_policies (
	budget_policy_id VARCHAR(36) NOT NULL, 
	budget_unit VARCHAR(32) NOT NULL, 
	budget_amount FLOAT NOT NULL, 
	duration_unit VARCHAR(32) NOT NULL, 
	duration_value INTEGER NOT NULL, 
	target_scope VARCHAR(32) NOT NULL, 
	budget_action VARCHAR(32) NOT NULL, 
	created_by VARCHAR(255), 
	created_at BIGINT NOT NULL, 
	last_updated_by VARCHAR(255), 
	last_updated_at BIGINT NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, target_value VARCHAR(255), 
	CONSTRAINT budget_policies_pk PRIMARY KEY (budget_policy_id)
);
CREATE TABLE "datasets" (
	dataset_uuid VARCHAR(36) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	name VARCHAR(500) NOT NULL, 
	digest VARCHAR(36) NOT NULL, 
	dataset_source_type VARCHAR(36) NOT NULL, 
	dataset_source TEXT NOT NULL, 
	dataset_schema TEXT, 
	dataset_profile TEXT, 
	CONSTRAINT dataset_pk PRIMARY KEY (experiment_id, name, digest), 
	CONSTRAINT fk_datasets_experiment_id_experiments FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id) ON DELETE CASCADE
);
CREATE TABLE endpoint_bindings (
	endpoint_id VARCHAR(36) NOT NULL, 
	resource_type VARCHAR(50) NOT NULL, 
	resource_id VARCHAR(255) NOT NULL, 
	created_at BIGINT NOT NULL, 
	created_by VARCHAR(255), 
	last_updated_at BIGINT NOT NULL, 
	last_updated_by VARCHAR(255), display_name VARCHAR(255), 
	CONSTRAINT endpoint_bindings_pk PRIMARY KEY (endpoint_id, resource_type, resource_id), 
	CONSTRAINT fk_endpoint_bindings_endpoint_id FOREIGN KEY(endpoint_id) REFERENCES endpoints (endpoint_id) ON DELETE CASCADE
);
CREATE TABLE endpoint_model_mappings (
	mapping_id VARCHAR(36) NOT NULL, 
	endpoint_id VARCHAR(36) NOT NULL, 
	model_definition_id VARCHAR(36) NOT NULL, 
	weight FLOAT NOT NULL, 
	created_by VARCHAR(255), 
	created_at BIGINT NOT NULL, linkage_type VARCHAR(64) DEFAULT 'PRIMARY' NOT NULL, fallback_order INTEGER, 
	CONSTRAINT endpoint_model_mappings_pk PRIMARY KEY (mapping_id), 
	CONSTRAINT fk_endpoint_model_mappings_endpoint_id FOREIGN KEY(endpoint_id) REFERENCES endpoints (endpoint_id) ON DELETE CASCADE, 
	CONSTRAINT fk_endpoint_model_mappings_model_definition_id FOREIGN KEY(model_definition_id) REFERENCES model_definitions (model_definition_id)
);
CREATE TABLE endpoint_tags (
	"key" VARCHAR(250) NOT NULL, 
	value VARCHAR(5000), 
	endpoint_id VARCHAR(36) NOT NULL, 
	CONSTRAINT endpoint_tag_pk PRIMARY KEY ("key", endpoint_id), 
	CONSTRAINT fk_endpoint_tags_endpoint_id FOREIGN KEY(endpoint_id) REFERENCES endpoints (endpoint_id) ON DELETE CASCADE
);
CREATE TABLE "endpoints" (
	endpoint_id VARCHAR(36) NOT NULL, 
	name VARCHAR(255), 
	created_by VARCHAR(255), 
	created_at BIGINT NOT NULL, 
	last_updated_by VARCHAR(255), 
	last_updated_at BIGINT NOT NULL, 
	routing_strategy VARCHAR(64), 
	fallback_config_json TEXT, 
	experiment_id INTEGER, 
	usage_tracking BOOLEAN DEFAULT '0' NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, exclude_content BOOLEAN DEFAULT '0' NOT NULL, 
	CONSTRAINT endpoints_pk PRIMARY KEY (endpoint_id), 
	CONSTRAINT fk_endpoints_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id) ON DELETE SET NULL, 
	CONSTRAINT uq_endpoints_workspace_name UNIQUE (workspace, name)
);
CREATE TABLE entity_associations (
	association_id VARCHAR(36) NOT NULL, 
	source_type VARCHAR(36) NOT NULL, 
	source_id VARCHAR(36) NOT NULL, 
	destination_type VARCHAR(36) NOT NULL, 
	destination_id VARCHAR(36) NOT NULL, 
	created_time BIGINT, 
	CONSTRAINT entity_associations_pk PRIMARY KEY (source_type, source_id, destination_type, destination_id)
);
CREATE TABLE "evaluation_dataset_records" (
	dataset_record_id VARCHAR(36) NOT NULL, 
	dataset_id VARCHAR(36) NOT NULL, 
	inputs JSON NOT NULL, 
	expectations JSON, 
	tags JSON, 
	source JSON, 
	source_id VARCHAR(36), 
	source_type VARCHAR(255), 
	created_time BIGINT, 
	last_update_time BIGINT, 
	created_by VARCHAR(255), 
	last_updated_by VARCHAR(255), 
	input_hash VARCHAR(64) NOT NULL, outputs JSON, 
	CONSTRAINT evaluation_dataset_records_pk PRIMARY KEY (dataset_record_id), 
	CONSTRAINT fk_evaluation_dataset_records_dataset_id FOREIGN KEY(dataset_id) REFERENCES evaluation_datasets (dataset_id) ON DELETE CASCADE, 
	CONSTRAINT unique_dataset_input UNIQUE (dataset_id, input_hash)
);
CREATE TABLE evaluation_dataset_tags (
	dataset_id VARCHAR(36) NOT NULL, 
	"key" VARCHAR(255) NOT NULL, 
	value VARCHAR(5000), 
	CONSTRAINT evaluation_dataset_tags_pk PRIMARY KEY (dataset_id, "key"), 
	CONSTRAINT fk_evaluation_dataset_tags_dataset_id FOREIGN KEY(dataset_id) REFERENCES evaluation_datasets (dataset_id) ON DELETE CASCADE
);
CREATE TABLE "evaluation_datasets" (
	dataset_id VARCHAR(36) NOT NULL, 
	name VARCHAR(255) NOT NULL, 
	schema TEXT, 
	profile TEXT, 
	digest VARCHAR(64), 
	created_time BIGINT, 
	last_update_time BIGINT, 
	created_by VARCHAR(255), 
	last_updated_by VARCHAR(255), 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT evaluation_datasets_pk PRIMARY KEY (dataset_id)
);
CREATE TABLE "experiment_tags" (
	"key" VARCHAR(250) NOT NULL, 
	value TEXT, 
	experiment_id INTEGER NOT NULL, 
	CONSTRAINT experiment_tag_pk PRIMARY KEY ("key", experiment_id), 
	FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id)
);
INSERT INTO "experiment_tags" VALUES('mlflow.experimentKind','custom_model_development',1);
INSERT INTO "experiment_tags" VALUES('mlflow.sharedViewState.trainperf','{"selectedColumns": ["metrics.`speed/samples_per_s`", "metrics.`memory/peak_mb`", "metrics.`val/accuracy`", "tags.`status`", "tags.`reason`"], "columnWidths": {"metrics.`speed/samples_per_s`": 175, "metrics.`memory/peak_mb`": 175, "metrics.`val/accuracy`": 175}, "runsHiddenMode": "SHOW_ALL", "orderByKey": "metrics.`speed/samples_per_s`", "orderByAsc": false, "isAccordionReordered": true, "compareRunSections": [{"uuid": "trainperf", "name": "Comparison", "display": true, "isReordered": true, "columns": 1}], "compareRunCharts": [{"uuid": "tradeoff", "type": "SCATTER", "metricSectionId": "trainperf", "isGenerated": false, "xaxis": {"key": "speed/samples_per_s", "type": "METRIC"}, "yaxis": {"key": "val/accuracy", "type": "METRIC"}, "runsCountToCompare": 100}, {"uuid": "speed", "type": "BAR", "metricSectionId": "trainperf", "isGenerated": false, "metricKey": "speed/samples_per_s"}, {"uuid": "memory", "type": "BAR", "metricSectionId": "trainperf", "isGenerated": false, "metricKey": "memory/peak_mb"}]}',1);
INSERT INTO "experiment_tags" VALUES('mlflow.experimentKind','custom_model_development',2);
INSERT INTO "experiment_tags" VALUES('mlflow.sharedViewState.trainperf','{"selectedColumns": ["metrics.`speed/samples_per_s`", "metrics.`memory/peak_mb`", "metrics.`val/accuracy`", "tags.`status`", "tags.`reason`"], "columnWidths": {"metrics.`speed/samples_per_s`": 175, "metrics.`memory/peak_mb`": 175, "metrics.`val/accuracy`": 175}, "runsHiddenMode": "SHOW_ALL", "orderByKey": "metrics.`speed/samples_per_s`", "orderByAsc": false, "isAccordionReordered": true, "compareRunSections": [{"uuid": "trainperf", "name": "Comparison", "display": true, "isReordered": true, "columns": 1}], "compareRunCharts": [{"uuid": "tradeoff", "type": "SCATTER", "metricSectionId": "trainperf", "isGenerated": false, "xaxis": {"key": "speed/samples_per_s", "type": "METRIC"}, "yaxis": {"key": "val/accuracy", "type": "METRIC"}, "runsCountToCompare": 100}, {"uuid": "speed", "type": "BAR", "metricSectionId": "trainperf", "isGenerated": false, "metricKey": "speed/samples_per_s"}, {"uuid": "memory", "type": "BAR", "metricSectionId": "trainperf", "isGenerated": false, "metricKey": "memory/peak_mb"}]}',2);
INSERT INTO "experiment_tags" VALUES('mlflow.experimentKind','custom_model_development',3);
CREATE TABLE "experiments" (
	experiment_id INTEGER NOT NULL, 
	name VARCHAR(256) NOT NULL, 
	artifact_location VARCHAR(256), 
	lifecycle_stage VARCHAR(32), 
	creation_time BIGINT, 
	last_update_time BIGINT, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT experiment_pk PRIMARY KEY (experiment_id), 
	CONSTRAINT experiments_lifecycle_stage CHECK (lifecycle_stage IN ('active', 'deleted')), 
	CONSTRAINT uq_experiments_workspace_name UNIQUE (workspace, name)
);
INSERT INTO "experiments" VALUES(0,'Default','/project/mlruns/0','active',1798747266546,1798747266546,'default');
INSERT INTO "experiments" VALUES(1,'trainperf','file:///project/mlartifacts','active',1798747266640,1798747266640,'default');
INSERT INTO "experiments" VALUES(2,'command','file:///project/mlartifacts','active',1798747281688,1798747281688,'default');
INSERT INTO "experiments" VALUES(3,'killed','file:///project/mlartifacts','active',1798747365021,1798747365021,'default');
CREATE TABLE guardrail_configs (
	endpoint_id VARCHAR(36) NOT NULL, 
	guardrail_id VARCHAR(36) NOT NULL, 
	execution_order INTEGER, 
	created_by VARCHAR(255), 
	created_at BIGINT NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT guardrail_configs_pk PRIMARY KEY (endpoint_id, guardrail_id), 
	CONSTRAINT fk_guardrail_configs_endpoint_id FOREIGN KEY(endpoint_id) REFERENCES endpoints (endpoint_id) ON DELETE CASCADE, 
	CONSTRAINT fk_guardrail_configs_guardrail_id FOREIGN KEY(guardrail_id) REFERENCES guardrails (guardrail_id) ON DELETE CASCADE
);
CREATE TABLE guardrails (
	guardrail_id VARCHAR(36) NOT NULL, 
	name VARCHAR(255) NOT NULL, 
	scorer_id VARCHAR(36) NOT NULL, 
	scorer_version INTEGER NOT NULL, 
	stage VARCHAR(32) NOT NULL, 
	action VARCHAR(32) NOT NULL, 
	action_endpoint_id VARCHAR(36), 
	created_by VARCHAR(255), 
	created_at BIGINT NOT NULL, 
	last_updated_by VARCHAR(255), 
	last_updated_at BIGINT NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT guardrails_pk PRIMARY KEY (guardrail_id), 
	CONSTRAINT fk_guardrails_scorer_version FOREIGN KEY(scorer_id, scorer_version) REFERENCES scorer_versions (scorer_id, scorer_version), 
	CONSTRAINT fk_guardrails_action_endpoint_id FOREIGN KEY(action_endpoint_id) REFERENCES endpoints (endpoint_id) ON DELETE SET NULL
);
CREATE TABLE input_tags (
	input_uuid VARCHAR(36) NOT NULL, 
	name VARCHAR(255) NOT NULL, 
	value VARCHAR(500) NOT NULL, 
	CONSTRAINT input_tags_pk PRIMARY KEY (input_uuid, name)
);
CREATE TABLE inputs (
	input_uuid VARCHAR(36) NOT NULL, 
	source_type VARCHAR(36) NOT NULL, 
	source_id VARCHAR(36) NOT NULL, 
	destination_type VARCHAR(36) NOT NULL, 
	destination_id VARCHAR(36) NOT NULL, step BIGINT DEFAULT '0' NOT NULL, 
	CONSTRAINT inputs_pk PRIMARY KEY (source_type, source_id, destination_type, destination_id)
);
CREATE TABLE issue_categories (
	issue_id VARCHAR(36) NOT NULL, 
	category_hash VARCHAR(64) NOT NULL, 
	category TEXT NOT NULL, 
	CONSTRAINT issue_categories_pk PRIMARY KEY (issue_id, category_hash), 
	CONSTRAINT fk_issue_categories_issue_id FOREIGN KEY(issue_id) REFERENCES issues (issue_id) ON DELETE CASCADE
);
CREATE TABLE issues (
	issue_id VARCHAR(36) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	name VARCHAR(250) NOT NULL, 
	description TEXT NOT NULL, 
	status VARCHAR(50) NOT NULL, 
	severity VARCHAR(50), 
	root_causes TEXT, 
	source_run_id VARCHAR(32), 
	categories TEXT, 
	created_timestamp BIGINT NOT NULL, 
	last_updated_timestamp BIGINT NOT NULL, 
	created_by VARCHAR(255), last_seen_timestamp BIGINT, last_updated_by VARCHAR(255), metadata TEXT, 
	CONSTRAINT issues_pk PRIMARY KEY (issue_id), 
	CONSTRAINT fk_issues_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id) ON DELETE CASCADE, 
	CONSTRAINT fk_issues_source_run_id FOREIGN KEY(source_run_id) REFERENCES runs (run_uuid) ON DELETE SET NULL
);
CREATE TABLE job_locks (
	lock_key VARCHAR(255) NOT NULL, 
	job_id VARCHAR(36) NOT NULL, 
	acquired_at BIGINT NOT NULL, 
	CONSTRAINT job_locks_pk PRIMARY KEY (lock_key), 
	CONSTRAINT fk_job_locks_job_id FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE
);
CREATE TABLE "jobs" (
	id VARCHAR(36) NOT NULL, 
	creation_time BIGINT NOT NULL, 
	job_name VARCHAR(500) NOT NULL, 
	params TEXT NOT NULL, 
	timeout FLOAT, 
	status INTEGER NOT NULL, 
	result TEXT, 
	retry_count INTEGER NOT NULL, 
	last_update_time BIGINT NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, status_details JSON, creator VARCHAR(255), executor_backend VARCHAR(255), lease_expires_at BIGINT, status_message TEXT, progress JSON, progress_updated_at BIGINT, token_hash VARCHAR(64), scoped_permissions JSON, next_attempt_at BIGINT, 
	CONSTRAINT jobs_pk PRIMARY KEY (id)
);
CREATE TABLE label_schemas (
	schema_id VARCHAR(36) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	name VARCHAR(250) NOT NULL, 
	type VARCHAR(16) NOT NULL, 
	instruction TEXT, 
	enable_comment BOOLEAN DEFAULT '0' NOT NULL, 
	input_type VARCHAR(32) NOT NULL, 
	input_config TEXT NOT NULL, 
	created_by VARCHAR(255), 
	created_time BIGINT NOT NULL, 
	last_update_time BIGINT NOT NULL, 
	is_default BOOLEAN DEFAULT 0 NOT NULL, 
	CONSTRAINT label_schemas_pk PRIMARY KEY (schema_id), 
	CONSTRAINT fk_label_schemas_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id) ON DELETE CASCADE, 
	CONSTRAINT uq_label_schemas_exp_name UNIQUE (experiment_id, name)
);
CREATE TABLE "latest_metrics" (
	"key" VARCHAR(250) NOT NULL, 
	value FLOAT NOT NULL, 
	timestamp BIGINT, 
	step BIGINT NOT NULL, 
	is_nan BOOLEAN NOT NULL, 
	run_uuid VARCHAR(32) NOT NULL, 
	CONSTRAINT latest_metric_pk PRIMARY KEY ("key", run_uuid), 
	FOREIGN KEY(run_uuid) REFERENCES runs (run_uuid), 
	CHECK (is_nan IN (0, 1))
);
INSERT INTO "latest_metrics" VALUES('speed/step_ms',1.4733,1798747270253,96,0,'f622b55818254740971476ac9f121bc7');
INSERT INTO "latest_metrics" VALUES('speed/data_wait',0.29321,1798747270253,96,0,'f622b55818254740971476ac9f121bc7');
INSERT INTO "latest_metrics" VALUES('speed/samples_per_s',5430.2,1798747270253,96,0,'f622b55818254740971476ac9f121bc7');
INSERT INTO "latest_metrics" VALUES('train/loss',0.4347584,1798747270253,96,0,'f622b55818254740971476ac9f121bc7');
INSERT INTO "latest_metrics" VALUES('val_acc',0.9375,1798747270222,96,0,'f622b55818254740971476ac9f121bc7');
INSERT INTO "latest_metrics" VALUES('epoch',1.0,1798747270222,96,0,'f622b55818254740971476ac9f121bc7');
INSERT INTO "latest_metrics" VALUES('val/samples',48.0,1798747270222,96,0,'f622b55818254740971476ac9f121bc7');
INSERT INTO "latest_metrics" VALUES('memory/host_mb',593.27,1798747270253,96,0,'f622b55818254740971476ac9f121bc7');
INSERT INTO "latest_metrics" VALUES('memory/weights_mb',0.00019073,1798747270253,96,0,'f622b55818254740971476ac9f121bc7');
INSERT INTO "latest_metrics" VALUES('memory/gradients_mb',0.00019073,1798747270253,96,0,'f622b55818254740971476ac9f121bc7');
INSERT INTO "latest_metrics" VALUES('memory/optimizer_mb',0.00019073,1798747270253,96,0,'f622b55818254740971476ac9f121bc7');
INSERT INTO "latest_metrics" VALUES('memory/peak_mb',0.0011292,1798747270253,96,0,'f622b55818254740971476ac9f121bc7');
INSERT INTO "latest_metrics" VALUES('memory/activations_mb',0.00032425,1798747270253,96,0,'f622b55818254740971476ac9f121bc7');
INSERT INTO "latest_metrics" VALUES('speed/warmup_s',0.045115,1798747270253,96,0,'f622b55818254740971476ac9f121bc7');
INSERT INTO "latest_metrics" VALUES('val/accuracy',0.9375,1798747270255,96,0,'f622b55818254740971476ac9f121bc7');
INSERT INTO "latest_metrics" VALUES('train/samples',96.0,1798747270255,96,0,'f622b55818254740971476ac9f121bc7');
INSERT INTO "latest_metrics" VALUES('train/seconds',0.05837434,1798747270255,96,0,'f622b55818254740971476ac9f121bc7');
INSERT INTO "latest_metrics" VALUES('check/gradient_error',0.0,1798747270255,96,0,'f622b55818254740971476ac9f121bc7');
INSERT INTO "latest_metrics" VALUES('check/weight_error',0.0,1798747270255,96,0,'f622b55818254740971476ac9f121bc7');
INSERT INTO "latest_metrics" VALUES('speed/mfu',1.3538e-05,1798747270255,96,0,'f622b55818254740971476ac9f121bc7');
INSERT INTO "latest_metrics" VALUES('speed/step_ms',1.9824,1798747271380,96,0,'ce81033818694df1aae4ccb751d85106');
INSERT INTO "latest_metrics" VALUES('speed/data_wait',0.29198,1798747271380,96,0,'ce81033818694df1aae4ccb751d85106');
INSERT INTO "latest_metrics" VALUES('speed/samples_per_s',4035.4,1798747271380,96,0,'ce81033818694df1aae4ccb751d85106');
INSERT INTO "latest_metrics" VALUES('train/loss',0.3620911,1798747271380,96,0,'ce81033818694df1aae4ccb751d85106');
INSERT INTO "latest_metrics" VALUES('val_acc',0.9583333,1798747271316,96,0,'ce81033818694df1aae4ccb751d85106');
INSERT INTO "latest_metrics" VALUES('epoch',1.0,1798747271316,96,0,'ce81033818694df1aae4ccb751d85106');
INSERT INTO "latest_metrics" VALUES('val/samples',48.0,1798747271316,96,0,'ce81033818694df1aae4ccb751d85106');
INSERT INTO "latest_metrics" VALUES('memory/host_mb',593.2,1798747271380,96,0,'ce81033818694df1aae4ccb751d85106');
INSERT INTO "latest_metrics" VALUES('memory/weights_mb',0.00019073,1798747271380,96,0,'ce81033818694df1aae4ccb751d85106');
INSERT INTO "latest_metrics" VALUES('memory/gradients_mb',0.00019073,1798747271380,96,0,'ce81033818694df1aae4ccb751d85106');
INSERT INTO "latest_metrics" VALUES('memory/optimizer_mb',0.00019073,1798747271380,96,0,'ce81033818694df1aae4ccb751d85106');
INSERT INTO "latest_metrics" VALUES('memory/peak_mb',0.0011292,1798747271380,96,0,'ce81033818694df1aae4ccb751d85106');
INSERT INTO "latest_metrics" VALUES('memory/activations_mb',0.00032425,1798747271380,96,0,'ce81033818694df1aae4ccb751d85106');
INSERT INTO "latest_metrics" VALUES('speed/warmup_s',0.082551,1798747271380,96,0,'ce81033818694df1aae4ccb751d85106');
INSERT INTO "latest_metrics" VALUES('val/accuracy',0.9583333,1798747271382,96,0,'ce81033818694df1aae4ccb751d85106');
INSERT INTO "latest_metrics" VALUES('train/samples',96.0,1798747271382,96,0,'ce81033818694df1aae4ccb751d85106');
INSERT INTO "latest_metrics" VALUES('train/seconds',0.100393,1798747271382,96,0,'ce81033818694df1aae4ccb751d85106');
INSERT INTO "latest_metrics" VALUES('check/gradient_error',0.0,1798747271382,96,0,'ce81033818694df1aae4ccb751d85106');
INSERT INTO "latest_metrics" VALUES('check/weight_error',0.0,1798747271382,96,0,'ce81033818694df1aae4ccb751d85106');
INSERT INTO "latest_metrics" VALUES('speed/mfu',1.5563e-05,1798747271382,96,0,'ce81033818694df1aae4ccb751d85106');
INSERT INTO "latest_metrics" VALUES('speed/step_ms',3.9067,1798747272616,96,0,'b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "latest_metrics" VALUES('speed/data_wait',0.17498,1798747272616,96,0,'b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "latest_metrics" VALUES('speed/samples_per_s',2047.7,1798747272616,96,0,'b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "latest_metrics" VALUES('train/loss',0.4347584,1798747272616,96,0,'b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "latest_metrics" VALUES('val_acc',0.9375,1798747272550,96,0,'b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "latest_metrics" VALUES('epoch',1.0,1798747272550,96,0,'b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "latest_metrics" VALUES('val/samples',48.0,1798747272550,96,0,'b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "latest_metrics" VALUES('memory/host_mb',597.74,1798747272616,96,0,'b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "latest_metrics" VALUES('memory/weights_mb',0.00019073,1798747272616,96,0,'b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "latest_metrics" VALUES('memory/gradients_mb',0.00019073,1798747272616,96,0,'b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "latest_metrics" VALUES('memory/optimizer_mb',0.00019073,1798747272616,96,0,'b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "latest_metrics" VALUES('memory/peak_mb',0.00103,1798747272616,96,0,'b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "latest_metrics" VALUES('memory/activations_mb',0.00019455,1798747272616,96,0,'b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "latest_metrics" VALUES('speed/warmup_s',0.11621,1798747272616,96,0,'b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "latest_metrics" VALUES('val/accuracy',0.9375,1798747272618,96,0,'b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "latest_metrics" VALUES('train/samples',96.0,1798747272618,96,0,'b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "latest_metrics" VALUES('train/seconds',0.1513701,1798747272618,96,0,'b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "latest_metrics" VALUES('check/gradient_error',7.619639e-08,1798747272618,96,0,'b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "latest_metrics" VALUES('check/weight_error',1.1596e-07,1798747272618,96,0,'b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "latest_metrics" VALUES('speed/mfu',5.697e-06,1798747272618,96,0,'b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "latest_metrics" VALUES('speed/step_ms',5.0395,1798747273845,96,0,'5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "latest_metrics" VALUES('speed/data_wait',0.14799,1798747273845,96,0,'5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "latest_metrics" VALUES('speed/samples_per_s',1587.5,1798747273845,96,0,'5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "latest_metrics" VALUES('train/loss',0.3620911,1798747273845,96,0,'5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "latest_metrics" VALUES('val_acc',0.9583333,1798747273815,96,0,'5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "latest_metrics" VALUES('epoch',1.0,1798747273815,96,0,'5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "latest_metrics" VALUES('val/samples',48.0,1798747273816,96,0,'5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "latest_metrics" VALUES('memory/host_mb',597.8,1798747273845,96,0,'5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "latest_metrics" VALUES('memory/weights_mb',0.00019073,1798747273845,96,0,'5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "latest_metrics" VALUES('memory/gradients_mb',0.00019073,1798747273845,96,0,'5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "latest_metrics" VALUES('memory/optimizer_mb',0.00019073,1798747273845,96,0,'5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "latest_metrics" VALUES('memory/peak_mb',0.00103,1798747273845,96,0,'5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "latest_metrics" VALUES('memory/activations_mb',0.00019455,1798747273845,96,0,'5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "latest_metrics" VALUES('speed/warmup_s',0.065737,1798747273845,96,0,'5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "latest_metrics" VALUES('val/accuracy',0.9583333,1798747273847,96,0,'5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "latest_metrics" VALUES('train/samples',96.0,1798747273847,96,0,'5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "latest_metrics" VALUES('train/seconds',0.1110925,1798747273847,96,0,'5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "latest_metrics" VALUES('check/gradient_error',3.868447e-08,1798747273847,96,0,'5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "latest_metrics" VALUES('check/weight_error',9.640536e-08,1798747273847,96,0,'5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "latest_metrics" VALUES('speed/mfu',3.974e-06,1798747273847,96,0,'5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "latest_metrics" VALUES('val_acc',0.9375,1798747290228,96,0,'217728ba296d4178b146ef42207dbe0d');
INSERT INTO "latest_metrics" VALUES('epoch',1.0,1798747290228,96,0,'217728ba296d4178b146ef42207dbe0d');
INSERT INTO "latest_metrics" VALUES('val/samples',48.0,1798747290228,96,0,'217728ba296d4178b146ef42207dbe0d');
INSERT INTO "latest_metrics" VALUES('speed/step_ms',2.6855,1798747290296,96,0,'217728ba296d4178b146ef42207dbe0d');
INSERT INTO "latest_metrics" VALUES('speed/data_wait',0.24916,1798747290296,96,0,'217728ba296d4178b146ef42207dbe0d');
INSERT INTO "latest_metrics" VALUES('speed/samples_per_s',2979.0,1798747290296,96,0,'217728ba296d4178b146ef42207dbe0d');
INSERT INTO "latest_metrics" VALUES('train/loss',0.5955955,1798747290296,96,0,'217728ba296d4178b146ef42207dbe0d');
INSERT INTO "latest_metrics" VALUES('memory/host_mb',667.8,1798747290296,96,0,'217728ba296d4178b146ef42207dbe0d');
INSERT INTO "latest_metrics" VALUES('memory/weights_mb',0.00019073,1798747290296,96,0,'217728ba296d4178b146ef42207dbe0d');
INSERT INTO "latest_metrics" VALUES('memory/gradients_mb',0.00019073,1798747290296,96,0,'217728ba296d4178b146ef42207dbe0d');
INSERT INTO "latest_metrics" VALUES('memory/optimizer_mb',0.00019073,1798747290296,96,0,'217728ba296d4178b146ef42207dbe0d');
INSERT INTO "latest_metrics" VALUES('memory/peak_mb',0.0011292,1798747290296,96,0,'217728ba296d4178b146ef42207dbe0d');
INSERT INTO "latest_metrics" VALUES('memory/activations_mb',0.00032425,1798747290296,96,0,'217728ba296d4178b146ef42207dbe0d');
INSERT INTO "latest_metrics" VALUES('speed/warmup_s',0.099573,1798747290296,96,0,'217728ba296d4178b146ef42207dbe0d');
INSERT INTO "latest_metrics" VALUES('val/accuracy',0.9375,1798747290298,96,0,'217728ba296d4178b146ef42207dbe0d');
INSERT INTO "latest_metrics" VALUES('train/samples',96.0,1798747290298,96,0,'217728ba296d4178b146ef42207dbe0d');
INSERT INTO "latest_metrics" VALUES('train/seconds',0.1237423,1798747290298,96,0,'217728ba296d4178b146ef42207dbe0d');
INSERT INTO "latest_metrics" VALUES('check/gradient_error',0.0,1798747290298,96,0,'217728ba296d4178b146ef42207dbe0d');
INSERT INTO "latest_metrics" VALUES('check/weight_error',0.0,1798747290298,96,0,'217728ba296d4178b146ef42207dbe0d');
INSERT INTO "latest_metrics" VALUES('speed/mfu',7.8798e-06,1798747290298,96,0,'217728ba296d4178b146ef42207dbe0d');
INSERT INTO "latest_metrics" VALUES('val_acc',0.9375,1798747291114,96,0,'7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "latest_metrics" VALUES('epoch',1.0,1798747291114,96,0,'7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "latest_metrics" VALUES('val/samples',48.0,1798747291115,96,0,'7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "latest_metrics" VALUES('speed/step_ms',2.1886,1798747291177,96,0,'7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "latest_metrics" VALUES('speed/data_wait',0.24902,1798747291177,96,0,'7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "latest_metrics" VALUES('speed/samples_per_s',3655.4,1798747291177,96,0,'7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "latest_metrics" VALUES('train/loss',0.5955956,1798747291177,96,0,'7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "latest_metrics" VALUES('memory/host_mb',662.53,1798747291177,96,0,'7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "latest_metrics" VALUES('memory/weights_mb',0.00019073,1798747291177,96,0,'7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "latest_metrics" VALUES('memory/gradients_mb',0.00019073,1798747291177,96,0,'7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "latest_metrics" VALUES('memory/optimizer_mb',0.00019073,1798747291177,96,0,'7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "latest_metrics" VALUES('memory/peak_mb',0.0011292,1798747291177,96,0,'7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "latest_metrics" VALUES('memory/activations_mb',0.00032425,1798747291177,96,0,'7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "latest_metrics" VALUES('speed/warmup_s',0.080264,1798747291177,96,0,'7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "latest_metrics" VALUES('val/accuracy',0.9375,1798747291179,96,0,'7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "latest_metrics" VALUES('train/samples',96.0,1798747291179,96,0,'7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "latest_metrics" VALUES('train/seconds',0.09996135,1798747291179,96,0,'7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "latest_metrics" VALUES('check/gradient_error',0.0,1798747291179,96,0,'7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "latest_metrics" VALUES('check/weight_error',7.558769e-08,1798747291179,96,0,'7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "latest_metrics" VALUES('speed/mfu',9.7821e-06,1798747291179,96,0,'7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "latest_metrics" VALUES('speed/step_ms',15.407,1798747316185,400,0,'110676f164a54a0aa94c5024228e220b');
INSERT INTO "latest_metrics" VALUES('speed/data_wait',0.12569,1798747316185,400,0,'110676f164a54a0aa94c5024228e220b');
INSERT INTO "latest_metrics" VALUES('speed/samples_per_s',519.24,1798747316185,400,0,'110676f164a54a0aa94c5024228e220b');
INSERT INTO "latest_metrics" VALUES('train/loss',0.2860561,1798747316185,400,0,'110676f164a54a0aa94c5024228e220b');
INSERT INTO "latest_metrics" VALUES('memory/host_mb',652.87,1798747316187,400,0,'110676f164a54a0aa94c5024228e220b');
INSERT INTO "latest_metrics" VALUES('memory/weights_mb',0.00019073,1798747316187,400,0,'110676f164a54a0aa94c5024228e220b');
INSERT INTO "latest_metrics" VALUES('memory/gradients_mb',0.00019073,1798747316187,400,0,'110676f164a54a0aa94c5024228e220b');
INSERT INTO "latest_metrics" VALUES('memory/optimizer_mb',0.00019073,1798747316187,400,0,'110676f164a54a0aa94c5024228e220b');
INSERT INTO "latest_metrics" VALUES('memory/peak_mb',0.00098419,1798747316187,400,0,'110676f164a54a0aa94c5024228e220b');
INSERT INTO "latest_metrics" VALUES('memory/activations_mb',8.0109e-05,1798747316187,400,0,'110676f164a54a0aa94c5024228e220b');
INSERT INTO "latest_metrics" VALUES('memory/host_mb',671.53,1798747300787,0,0,'9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "latest_metrics" VALUES('memory/weights_mb',0.00019073,1798747300787,0,0,'9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "latest_metrics" VALUES('memory/gradients_mb',0.00019073,1798747300787,0,0,'9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "latest_metrics" VALUES('memory/optimizer_mb',0.00019073,1798747300787,0,0,'9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "latest_metrics" VALUES('memory/peak_mb',0.00098419,1798747300787,0,0,'9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "latest_metrics" VALUES('memory/activations_mb',8.0109e-05,1798747300787,0,0,'9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "latest_metrics" VALUES('speed/warmup_s',0.084123,1798747300787,0,0,'9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "latest_metrics" VALUES('train/samples_per_step',8.0,1798747300787,0,0,'9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "latest_metrics" VALUES('train/steps_per_epoch',6.0,1798747300787,0,0,'9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "latest_metrics" VALUES('train/planned_steps',18000.0,1798747300787,0,0,'9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "latest_metrics" VALUES('memory/host_mb',657.46,1798747316821,0,0,'e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "latest_metrics" VALUES('memory/weights_mb',0.00019073,1798747316821,0,0,'e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "latest_metrics" VALUES('memory/gradients_mb',0.00019073,1798747316821,0,0,'e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "latest_metrics" VALUES('memory/optimizer_mb',0.00019073,1798747316821,0,0,'e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "latest_metrics" VALUES('memory/peak_mb',0.0011292,1798747316821,0,0,'e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "latest_metrics" VALUES('memory/activations_mb',0.00032425,1798747316821,0,0,'e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "latest_metrics" VALUES('speed/warmup_s',0.11201,1798747316821,0,0,'e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "latest_metrics" VALUES('train/samples_per_step',8.0,1798747316821,0,0,'e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "latest_metrics" VALUES('train/steps_per_epoch',6.0,1798747316821,0,0,'e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "latest_metrics" VALUES('train/planned_steps',18000.0,1798747316821,0,0,'e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "latest_metrics" VALUES('speed/samples_per_s',2276.7,1798747316821,0,0,'e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "latest_metrics" VALUES('tune/gain',1.7734,1798747316821,0,0,'e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "latest_metrics" VALUES('check/gradient_error',0.0,1798747320028,0,0,'8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "latest_metrics" VALUES('check/weight_error',0.0,1798747320028,0,0,'8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "latest_metrics" VALUES('val_acc',1.0,1798747323174,2120,0,'f2727442ef294c45957a4949687ca34f');
INSERT INTO "latest_metrics" VALUES('epoch',44.0,1798747323174,2120,0,'f2727442ef294c45957a4949687ca34f');
INSERT INTO "latest_metrics" VALUES('val/samples',48.0,1798747323175,2120,0,'f2727442ef294c45957a4949687ca34f');
INSERT INTO "latest_metrics" VALUES('speed/step_ms',6.7882,1798747323211,2120,0,'f2727442ef294c45957a4949687ca34f');
INSERT INTO "latest_metrics" VALUES('speed/data_wait',0.075886,1798747323211,2120,0,'f2727442ef294c45957a4949687ca34f');
INSERT INTO "latest_metrics" VALUES('speed/samples_per_s',1178.5,1798747323211,2120,0,'f2727442ef294c45957a4949687ca34f');
INSERT INTO "latest_metrics" VALUES('train/loss',0.0009891115,1798747323211,2120,0,'f2727442ef294c45957a4949687ca34f');
INSERT INTO "latest_metrics" VALUES('memory/host_mb',652.46,1798747323211,2120,0,'f2727442ef294c45957a4949687ca34f');
INSERT INTO "latest_metrics" VALUES('memory/weights_mb',0.00019073,1798747323211,2120,0,'f2727442ef294c45957a4949687ca34f');
INSERT INTO "latest_metrics" VALUES('memory/gradients_mb',0.00019073,1798747323211,2120,0,'f2727442ef294c45957a4949687ca34f');
INSERT INTO "latest_metrics" VALUES('memory/optimizer_mb',0.00019073,1798747323211,2120,0,'f2727442ef294c45957a4949687ca34f');
INSERT INTO "latest_metrics" VALUES('memory/peak_mb',0.00098419,1798747323211,2120,0,'f2727442ef294c45957a4949687ca34f');
INSERT INTO "latest_metrics" VALUES('memory/activations_mb',8.0109e-05,1798747323211,2120,0,'f2727442ef294c45957a4949687ca34f');
INSERT INTO "latest_metrics" VALUES('speed/warmup_s',0.11254,1798747323211,2120,0,'f2727442ef294c45957a4949687ca34f');
INSERT INTO "latest_metrics" VALUES('val/accuracy',1.0,1798747323213,2120,0,'f2727442ef294c45957a4949687ca34f');
INSERT INTO "latest_metrics" VALUES('train/samples',2120.0,1798747323213,2120,0,'f2727442ef294c45957a4949687ca34f');
INSERT INTO "latest_metrics" VALUES('train/seconds',1.891041,1798747323213,2120,0,'f2727442ef294c45957a4949687ca34f');
INSERT INTO "latest_metrics" VALUES('train/first_loss',0.7436093,1798747323213,2120,0,'f2727442ef294c45957a4949687ca34f');
INSERT INTO "latest_metrics" VALUES('train/late_loss',0.001514475,1798747323213,2120,0,'f2727442ef294c45957a4949687ca34f');
INSERT INTO "latest_metrics" VALUES('val_acc',1.0,1798747324731,2120,0,'f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "latest_metrics" VALUES('epoch',44.0,1798747324731,2120,0,'f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "latest_metrics" VALUES('val/samples',48.0,1798747324731,2120,0,'f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "latest_metrics" VALUES('speed/step_ms',1.5508,1798747324792,2120,0,'f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "latest_metrics" VALUES('speed/data_wait',0.22151,1798747324792,2120,0,'f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "latest_metrics" VALUES('speed/samples_per_s',5158.8,1798747324792,2120,0,'f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "latest_metrics" VALUES('train/loss',0.0009891135,1798747324792,2120,0,'f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "latest_metrics" VALUES('memory/host_mb',638.04,1798747324792,2120,0,'f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "latest_metrics" VALUES('memory/weights_mb',0.00019073,1798747324792,2120,0,'f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "latest_metrics" VALUES('memory/gradients_mb',0.00019073,1798747324792,2120,0,'f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "latest_metrics" VALUES('memory/optimizer_mb',0.00019073,1798747324792,2120,0,'f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "latest_metrics" VALUES('memory/peak_mb',0.0011292,1798747324792,2120,0,'f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "latest_metrics" VALUES('memory/activations_mb',0.00032425,1798747324792,2120,0,'f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "latest_metrics" VALUES('speed/warmup_s',0.073493,1798747324792,2120,0,'f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "latest_metrics" VALUES('val/accuracy',1.0,1798747324794,2120,0,'f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "latest_metrics" VALUES('train/samples',2120.0,1798747324794,2120,0,'f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "latest_metrics" VALUES('train/seconds',0.4797902,1798747324794,2120,0,'f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "latest_metrics" VALUES('train/first_loss',0.7436093,1798747324794,2120,0,'f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "latest_metrics" VALUES('train/late_loss',0.001514475,1798747324794,2120,0,'f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "latest_metrics" VALUES('memory/host_mb',671.53,1798747332517,0,0,'caa96a994c984b4985049f9856934f2c');
INSERT INTO "latest_metrics" VALUES('memory/weights_mb',0.00019073,1798747332517,0,0,'caa96a994c984b4985049f9856934f2c');
INSERT INTO "latest_metrics" VALUES('memory/gradients_mb',0.00019073,1798747332517,0,0,'caa96a994c984b4985049f9856934f2c');
INSERT INTO "latest_metrics" VALUES('memory/optimizer_mb',0.00019073,1798747332517,0,0,'caa96a994c984b4985049f9856934f2c');
INSERT INTO "latest_metrics" VALUES('memory/peak_mb',0.00098419,1798747332517,0,0,'caa96a994c984b4985049f9856934f2c');
INSERT INTO "latest_metrics" VALUES('memory/activations_mb',8.0109e-05,1798747332517,0,0,'caa96a994c984b4985049f9856934f2c');
INSERT INTO "latest_metrics" VALUES('speed/warmup_s',0.084123,1798747332517,0,0,'caa96a994c984b4985049f9856934f2c');
INSERT INTO "latest_metrics" VALUES('train/samples_per_step',8.0,1798747332517,0,0,'caa96a994c984b4985049f9856934f2c');
INSERT INTO "latest_metrics" VALUES('train/steps_per_epoch',6.0,1798747332517,0,0,'caa96a994c984b4985049f9856934f2c');
INSERT INTO "latest_metrics" VALUES('train/planned_steps',18000.0,1798747332517,0,0,'caa96a994c984b4985049f9856934f2c');
INSERT INTO "latest_metrics" VALUES('speed/samples_per_s',1433.1,1798747332517,0,0,'caa96a994c984b4985049f9856934f2c');
INSERT INTO "latest_metrics" VALUES('bench/rounds',14.0,1798747332517,0,0,'caa96a994c984b4985049f9856934f2c');
INSERT INTO "latest_metrics" VALUES('memory/host_mb',657.46,1798747332520,0,0,'397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "latest_metrics" VALUES('memory/weights_mb',0.00019073,1798747332520,0,0,'397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "latest_metrics" VALUES('memory/gradients_mb',0.00019073,1798747332520,0,0,'397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "latest_metrics" VALUES('memory/optimizer_mb',0.00019073,1798747332520,0,0,'397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "latest_metrics" VALUES('memory/peak_mb',0.0011292,1798747332520,0,0,'397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "latest_metrics" VALUES('memory/activations_mb',0.00032425,1798747332520,0,0,'397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "latest_metrics" VALUES('speed/warmup_s',0.11201,1798747332520,0,0,'397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "latest_metrics" VALUES('train/samples_per_step',8.0,1798747332520,0,0,'397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "latest_metrics" VALUES('train/steps_per_epoch',6.0,1798747332520,0,0,'397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "latest_metrics" VALUES('train/planned_steps',18000.0,1798747332520,0,0,'397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "latest_metrics" VALUES('speed/samples_per_s',6291.3,1798747332520,0,0,'397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "latest_metrics" VALUES('tune/gain',1.7734,1798747332520,0,0,'397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "latest_metrics" VALUES('bench/rounds',14.0,1798747332520,0,0,'397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "latest_metrics" VALUES('bench/speedup',4.3899,1798747332520,0,0,'397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "latest_metrics" VALUES('bench/speedup_low',4.1513,1798747332520,0,0,'397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "latest_metrics" VALUES('bench/speedup_high',4.6422,1798747332520,0,0,'397b758c287840dfb04bc8eb346d3b03');
CREATE TABLE logged_model_metrics (
	model_id VARCHAR(36) NOT NULL, 
	metric_name VARCHAR(500) NOT NULL, 
	metric_timestamp_ms BIGINT NOT NULL, 
	metric_step BIGINT NOT NULL, 
	metric_value FLOAT, 
	experiment_id INTEGER NOT NULL, 
	run_id VARCHAR(32) NOT NULL, 
	dataset_uuid VARCHAR(36), 
	dataset_name VARCHAR(500), 
	dataset_digest VARCHAR(36), 
	CONSTRAINT logged_model_metrics_pk PRIMARY KEY (model_id, metric_name, metric_timestamp_ms, metric_step, run_id), 
	CONSTRAINT fk_logged_model_metrics_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id), 
	CONSTRAINT fk_logged_model_metrics_model_id FOREIGN KEY(model_id) REFERENCES logged_models (model_id) ON DELETE CASCADE, 
	CONSTRAINT fk_logged_model_metrics_run_id FOREIGN KEY(run_id) REFERENCES runs (run_uuid) ON DELETE CASCADE
);
CREATE TABLE logged_model_params (
	model_id VARCHAR(36) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	param_key VARCHAR(255) NOT NULL, 
	param_value TEXT NOT NULL, 
	CONSTRAINT logged_model_params_pk PRIMARY KEY (model_id, param_key), 
	CONSTRAINT fk_logged_model_params_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id), 
	CONSTRAINT fk_logged_model_params_model_id FOREIGN KEY(model_id) REFERENCES logged_models (model_id) ON DELETE CASCADE
);
CREATE TABLE logged_model_tags (
	model_id VARCHAR(36) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	tag_key VARCHAR(255) NOT NULL, 
	tag_value TEXT NOT NULL, 
	CONSTRAINT logged_model_tags_pk PRIMARY KEY (model_id, tag_key), 
	CONSTRAINT fk_logged_model_tags_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id), 
	CONSTRAINT fk_logged_model_tags_model_id FOREIGN KEY(model_id) REFERENCES logged_models (model_id) ON DELETE CASCADE
);
CREATE TABLE logged_models (
	model_id VARCHAR(36) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	name VARCHAR(500) NOT NULL, 
	artifact_location VARCHAR(1000) NOT NULL, 
	creation_timestamp_ms BIGINT NOT NULL, 
	last_updated_timestamp_ms BIGINT NOT NULL, 
	status INTEGER NOT NULL, 
	lifecycle_stage VARCHAR(32), 
	model_type VARCHAR(500), 
	source_run_id VARCHAR(32), 
	status_message VARCHAR(1000), 
	CONSTRAINT logged_models_pk PRIMARY KEY (model_id), 
	CONSTRAINT logged_models_lifecycle_stage_check CHECK (lifecycle_stage IN ('active', 'deleted')), 
	CONSTRAINT fk_logged_models_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id) ON DELETE CASCADE
);
CREATE TABLE mcp_access_endpoints (
	id VARCHAR(36) NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	server_name VARCHAR(256) NOT NULL, 
	server_version VARCHAR(128), 
	server_alias VARCHAR(256), 
	url VARCHAR(2048) NOT NULL, 
	transport_type VARCHAR(32) DEFAULT 'streamable-http' NOT NULL, 
	created_by VARCHAR(256), 
	last_updated_by VARCHAR(256), 
	created_at BIGINT NOT NULL, 
	last_updated_at BIGINT NOT NULL, 
	CONSTRAINT mcp_access_endpoints_pk PRIMARY KEY (id), 
	CONSTRAINT mcp_access_endpoints_server_fkey FOREIGN KEY(workspace, server_name) REFERENCES mcp_servers (workspace, name) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE mcp_server_aliases (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	name VARCHAR(256) NOT NULL, 
	alias VARCHAR(256) NOT NULL, 
	version VARCHAR(128) NOT NULL, 
	CONSTRAINT mcp_server_aliases_pk PRIMARY KEY (workspace, name, alias), 
	CONSTRAINT mcp_server_aliases_server_fkey FOREIGN KEY(workspace, name) REFERENCES mcp_servers (workspace, name) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE mcp_server_tags (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	name VARCHAR(256) NOT NULL, 
	"key" VARCHAR(250) NOT NULL, 
	value VARCHAR(5000), 
	CONSTRAINT mcp_server_tags_pk PRIMARY KEY (workspace, name, "key"), 
	CONSTRAINT mcp_server_tags_server_fkey FOREIGN KEY(workspace, name) REFERENCES mcp_servers (workspace, name) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE mcp_server_version_tags (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	name VARCHAR(256) NOT NULL, 
	version VARCHAR(128) NOT NULL, 
	"key" VARCHAR(250) NOT NULL, 
	value VARCHAR(5000), 
	CONSTRAINT mcp_server_version_tags_pk PRIMARY KEY (workspace, name, version, "key"), 
	CONSTRAINT mcp_server_version_tags_version_fkey FOREIGN KEY(workspace, name, version) REFERENCES mcp_server_versions (workspace, name, version) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE mcp_server_versions (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	name VARCHAR(256) NOT NULL, 
	version VARCHAR(128) NOT NULL, 
	version_major INTEGER NOT NULL, 
	version_minor INTEGER NOT NULL, 
	version_patch INTEGER NOT NULL, 
	version_prerelease_sort_key VARCHAR(512) NOT NULL, 
	server_json JSON NOT NULL, 
	status VARCHAR(20) DEFAULT 'draft' NOT NULL, 
	tools JSON, 
	source VARCHAR(512), 
	connect_options JSON, 
	created_by VARCHAR(256), 
	last_updated_by VARCHAR(256), 
	created_at BIGINT NOT NULL, 
	last_updated_at BIGINT NOT NULL, 
	CONSTRAINT mcp_server_versions_pk PRIMARY KEY (workspace, name, version), 
	CONSTRAINT mcp_server_versions_server_fkey FOREIGN KEY(workspace, name) REFERENCES mcp_servers (workspace, name) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE mcp_servers (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	name VARCHAR(256) NOT NULL, 
	display_name VARCHAR(256), 
	description TEXT, 
	icons JSON, 
	created_by VARCHAR(256), 
	last_updated_by VARCHAR(256), 
	created_at BIGINT NOT NULL, 
	last_updated_at BIGINT NOT NULL, 
	CONSTRAINT mcp_servers_pk PRIMARY KEY (workspace, name)
);
CREATE TABLE "metrics" (
	"key" VARCHAR(250) NOT NULL, 
	value FLOAT NOT NULL, 
	timestamp BIGINT NOT NULL, 
	run_uuid VARCHAR(32) NOT NULL, 
	step BIGINT DEFAULT '0' NOT NULL, 
	is_nan BOOLEAN DEFAULT '0' NOT NULL, 
	CONSTRAINT metric_pk PRIMARY KEY ("key", timestamp, step, run_uuid, value, is_nan), 
	FOREIGN KEY(run_uuid) REFERENCES runs (run_uuid), 
	CHECK (is_nan IN (0, 1))
);
INSERT INTO "metrics" VALUES('speed/step_ms',1.6217,1798747270085,'f622b55818254740971476ac9f121bc7',40,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.2511,1798747270085,'f622b55818254740971476ac9f121bc7',40,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',4933.1,1798747270085,'f622b55818254740971476ac9f121bc7',40,0);
INSERT INTO "metrics" VALUES('train/loss',0.6779011,1798747270085,'f622b55818254740971476ac9f121bc7',40,0);
INSERT INTO "metrics" VALUES('val_acc',0.7708333,1798747270134,'f622b55818254740971476ac9f121bc7',48,0);
INSERT INTO "metrics" VALUES('epoch',0.0,1798747270134,'f622b55818254740971476ac9f121bc7',48,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747270135,'f622b55818254740971476ac9f121bc7',48,0);
INSERT INTO "metrics" VALUES('speed/step_ms',1.5639,1798747270185,'f622b55818254740971476ac9f121bc7',80,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.28695,1798747270185,'f622b55818254740971476ac9f121bc7',80,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',5115.5,1798747270185,'f622b55818254740971476ac9f121bc7',80,0);
INSERT INTO "metrics" VALUES('train/loss',0.577625,1798747270185,'f622b55818254740971476ac9f121bc7',80,0);
INSERT INTO "metrics" VALUES('val_acc',0.9375,1798747270222,'f622b55818254740971476ac9f121bc7',96,0);
INSERT INTO "metrics" VALUES('epoch',1.0,1798747270222,'f622b55818254740971476ac9f121bc7',96,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747270222,'f622b55818254740971476ac9f121bc7',96,0);
INSERT INTO "metrics" VALUES('speed/step_ms',1.4733,1798747270253,'f622b55818254740971476ac9f121bc7',96,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.29321,1798747270253,'f622b55818254740971476ac9f121bc7',96,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',5430.2,1798747270253,'f622b55818254740971476ac9f121bc7',96,0);
INSERT INTO "metrics" VALUES('train/loss',0.4347584,1798747270253,'f622b55818254740971476ac9f121bc7',96,0);
INSERT INTO "metrics" VALUES('memory/host_mb',593.27,1798747270253,'f622b55818254740971476ac9f121bc7',96,0);
INSERT INTO "metrics" VALUES('memory/weights_mb',0.00019073,1798747270253,'f622b55818254740971476ac9f121bc7',96,0);
INSERT INTO "metrics" VALUES('memory/gradients_mb',0.00019073,1798747270253,'f622b55818254740971476ac9f121bc7',96,0);
INSERT INTO "metrics" VALUES('memory/optimizer_mb',0.00019073,1798747270253,'f622b55818254740971476ac9f121bc7',96,0);
INSERT INTO "metrics" VALUES('memory/peak_mb',0.0011292,1798747270253,'f622b55818254740971476ac9f121bc7',96,0);
INSERT INTO "metrics" VALUES('memory/activations_mb',0.00032425,1798747270253,'f622b55818254740971476ac9f121bc7',96,0);
INSERT INTO "metrics" VALUES('speed/warmup_s',0.045115,1798747270253,'f622b55818254740971476ac9f121bc7',96,0);
INSERT INTO "metrics" VALUES('val/accuracy',0.9375,1798747270255,'f622b55818254740971476ac9f121bc7',96,0);
INSERT INTO "metrics" VALUES('train/samples',96.0,1798747270255,'f622b55818254740971476ac9f121bc7',96,0);
INSERT INTO "metrics" VALUES('train/seconds',0.05837434,1798747270255,'f622b55818254740971476ac9f121bc7',96,0);
INSERT INTO "metrics" VALUES('check/gradient_error',0.0,1798747270255,'f622b55818254740971476ac9f121bc7',96,0);
INSERT INTO "metrics" VALUES('check/weight_error',0.0,1798747270255,'f622b55818254740971476ac9f121bc7',96,0);
INSERT INTO "metrics" VALUES('speed/mfu',1.3538e-05,1798747270255,'f622b55818254740971476ac9f121bc7',96,0);
INSERT INTO "metrics" VALUES('speed/step_ms',2.237,1798747271067,'ce81033818694df1aae4ccb751d85106',40,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.29381,1798747271067,'ce81033818694df1aae4ccb751d85106',40,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',3576.2,1798747271067,'ce81033818694df1aae4ccb751d85106',40,0);
INSERT INTO "metrics" VALUES('train/loss',0.736112,1798747271067,'ce81033818694df1aae4ccb751d85106',40,0);
INSERT INTO "metrics" VALUES('val_acc',0.8125,1798747271165,'ce81033818694df1aae4ccb751d85106',48,0);
INSERT INTO "metrics" VALUES('epoch',0.0,1798747271165,'ce81033818694df1aae4ccb751d85106',48,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747271165,'ce81033818694df1aae4ccb751d85106',48,0);
INSERT INTO "metrics" VALUES('speed/step_ms',2.1319,1798747271235,'ce81033818694df1aae4ccb751d85106',80,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.29062,1798747271235,'ce81033818694df1aae4ccb751d85106',80,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',3752.5,1798747271235,'ce81033818694df1aae4ccb751d85106',80,0);
INSERT INTO "metrics" VALUES('train/loss',0.5319836,1798747271235,'ce81033818694df1aae4ccb751d85106',80,0);
INSERT INTO "metrics" VALUES('val_acc',0.9583333,1798747271316,'ce81033818694df1aae4ccb751d85106',96,0);
INSERT INTO "metrics" VALUES('epoch',1.0,1798747271316,'ce81033818694df1aae4ccb751d85106',96,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747271316,'ce81033818694df1aae4ccb751d85106',96,0);
INSERT INTO "metrics" VALUES('speed/step_ms',1.9824,1798747271380,'ce81033818694df1aae4ccb751d85106',96,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.29198,1798747271380,'ce81033818694df1aae4ccb751d85106',96,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',4035.4,1798747271380,'ce81033818694df1aae4ccb751d85106',96,0);
INSERT INTO "metrics" VALUES('train/loss',0.3620911,1798747271380,'ce81033818694df1aae4ccb751d85106',96,0);
INSERT INTO "metrics" VALUES('memory/host_mb',593.2,1798747271380,'ce81033818694df1aae4ccb751d85106',96,0);
INSERT INTO "metrics" VALUES('memory/weights_mb',0.00019073,1798747271380,'ce81033818694df1aae4ccb751d85106',96,0);
INSERT INTO "metrics" VALUES('memory/gradients_mb',0.00019073,1798747271380,'ce81033818694df1aae4ccb751d85106',96,0);
INSERT INTO "metrics" VALUES('memory/optimizer_mb',0.00019073,1798747271380,'ce81033818694df1aae4ccb751d85106',96,0);
INSERT INTO "metrics" VALUES('memory/peak_mb',0.0011292,1798747271380,'ce81033818694df1aae4ccb751d85106',96,0);
INSERT INTO "metrics" VALUES('memory/activations_mb',0.00032425,1798747271380,'ce81033818694df1aae4ccb751d85106',96,0);
INSERT INTO "metrics" VALUES('speed/warmup_s',0.082551,1798747271380,'ce81033818694df1aae4ccb751d85106',96,0);
INSERT INTO "metrics" VALUES('val/accuracy',0.9583333,1798747271382,'ce81033818694df1aae4ccb751d85106',96,0);
INSERT INTO "metrics" VALUES('train/samples',96.0,1798747271382,'ce81033818694df1aae4ccb751d85106',96,0);
INSERT INTO "metrics" VALUES('train/seconds',0.100393,1798747271382,'ce81033818694df1aae4ccb751d85106',96,0);
INSERT INTO "metrics" VALUES('check/gradient_error',0.0,1798747271382,'ce81033818694df1aae4ccb751d85106',96,0);
INSERT INTO "metrics" VALUES('check/weight_error',0.0,1798747271382,'ce81033818694df1aae4ccb751d85106',96,0);
INSERT INTO "metrics" VALUES('speed/mfu',1.5563e-05,1798747271382,'ce81033818694df1aae4ccb751d85106',96,0);
INSERT INTO "metrics" VALUES('speed/step_ms',3.8961,1798747272283,'b0356a6f235449a39063d4a63aea9b91',40,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.1938,1798747272283,'b0356a6f235449a39063d4a63aea9b91',40,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',2053.3,1798747272283,'b0356a6f235449a39063d4a63aea9b91',40,0);
INSERT INTO "metrics" VALUES('train/loss',0.6779011,1798747272283,'b0356a6f235449a39063d4a63aea9b91',40,0);
INSERT INTO "metrics" VALUES('val_acc',0.7708333,1798747272378,'b0356a6f235449a39063d4a63aea9b91',48,0);
INSERT INTO "metrics" VALUES('epoch',0.0,1798747272378,'b0356a6f235449a39063d4a63aea9b91',48,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747272378,'b0356a6f235449a39063d4a63aea9b91',48,0);
INSERT INTO "metrics" VALUES('speed/step_ms',4.2796,1798747272471,'b0356a6f235449a39063d4a63aea9b91',80,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.17122,1798747272471,'b0356a6f235449a39063d4a63aea9b91',80,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',1869.3,1798747272471,'b0356a6f235449a39063d4a63aea9b91',80,0);
INSERT INTO "metrics" VALUES('train/loss',0.577625,1798747272471,'b0356a6f235449a39063d4a63aea9b91',80,0);
INSERT INTO "metrics" VALUES('val_acc',0.9375,1798747272550,'b0356a6f235449a39063d4a63aea9b91',96,0);
INSERT INTO "metrics" VALUES('epoch',1.0,1798747272550,'b0356a6f235449a39063d4a63aea9b91',96,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747272550,'b0356a6f235449a39063d4a63aea9b91',96,0);
INSERT INTO "metrics" VALUES('speed/step_ms',3.9067,1798747272616,'b0356a6f235449a39063d4a63aea9b91',96,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.17498,1798747272616,'b0356a6f235449a39063d4a63aea9b91',96,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',2047.7,1798747272616,'b0356a6f235449a39063d4a63aea9b91',96,0);
INSERT INTO "metrics" VALUES('train/loss',0.4347584,1798747272616,'b0356a6f235449a39063d4a63aea9b91',96,0);
INSERT INTO "metrics" VALUES('memory/host_mb',597.74,1798747272616,'b0356a6f235449a39063d4a63aea9b91',96,0);
INSERT INTO "metrics" VALUES('memory/weights_mb',0.00019073,1798747272616,'b0356a6f235449a39063d4a63aea9b91',96,0);
INSERT INTO "metrics" VALUES('memory/gradients_mb',0.00019073,1798747272616,'b0356a6f235449a39063d4a63aea9b91',96,0);
INSERT INTO "metrics" VALUES('memory/optimizer_mb',0.00019073,1798747272616,'b0356a6f235449a39063d4a63aea9b91',96,0);
INSERT INTO "metrics" VALUES('memory/peak_mb',0.00103,1798747272616,'b0356a6f235449a39063d4a63aea9b91',96,0);
INSERT INTO "metrics" VALUES('memory/activations_mb',0.00019455,1798747272616,'b0356a6f235449a39063d4a63aea9b91',96,0);
INSERT INTO "metrics" VALUES('speed/warmup_s',0.11621,1798747272616,'b0356a6f235449a39063d4a63aea9b91',96,0);
INSERT INTO "metrics" VALUES('val/accuracy',0.9375,1798747272618,'b0356a6f235449a39063d4a63aea9b91',96,0);
INSERT INTO "metrics" VALUES('train/samples',96.0,1798747272618,'b0356a6f235449a39063d4a63aea9b91',96,0);
INSERT INTO "metrics" VALUES('train/seconds',0.1513701,1798747272618,'b0356a6f235449a39063d4a63aea9b91',96,0);
INSERT INTO "metrics" VALUES('check/gradient_error',7.619639e-08,1798747272618,'b0356a6f235449a39063d4a63aea9b91',96,0);
INSERT INTO "metrics" VALUES('check/weight_error',1.1596e-07,1798747272618,'b0356a6f235449a39063d4a63aea9b91',96,0);
INSERT INTO "metrics" VALUES('speed/mfu',5.697e-06,1798747272618,'b0356a6f235449a39063d4a63aea9b91',96,0);
INSERT INTO "metrics" VALUES('speed/step_ms',4.743,1798747273587,'5e96b72e77ad47f48e3cb4ec7cafcb0e',40,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.19198,1798747273587,'5e96b72e77ad47f48e3cb4ec7cafcb0e',40,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',1686.7,1798747273587,'5e96b72e77ad47f48e3cb4ec7cafcb0e',40,0);
INSERT INTO "metrics" VALUES('train/loss',0.736112,1798747273587,'5e96b72e77ad47f48e3cb4ec7cafcb0e',40,0);
INSERT INTO "metrics" VALUES('val_acc',0.8125,1798747273661,'5e96b72e77ad47f48e3cb4ec7cafcb0e',48,0);
INSERT INTO "metrics" VALUES('epoch',0.0,1798747273661,'5e96b72e77ad47f48e3cb4ec7cafcb0e',48,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747273661,'5e96b72e77ad47f48e3cb4ec7cafcb0e',48,0);
INSERT INTO "metrics" VALUES('speed/step_ms',5.6368,1798747273772,'5e96b72e77ad47f48e3cb4ec7cafcb0e',80,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.14076,1798747273772,'5e96b72e77ad47f48e3cb4ec7cafcb0e',80,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',1419.3,1798747273772,'5e96b72e77ad47f48e3cb4ec7cafcb0e',80,0);
INSERT INTO "metrics" VALUES('train/loss',0.5319836,1798747273772,'5e96b72e77ad47f48e3cb4ec7cafcb0e',80,0);
INSERT INTO "metrics" VALUES('val_acc',0.9583333,1798747273815,'5e96b72e77ad47f48e3cb4ec7cafcb0e',96,0);
INSERT INTO "metrics" VALUES('epoch',1.0,1798747273815,'5e96b72e77ad47f48e3cb4ec7cafcb0e',96,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747273816,'5e96b72e77ad47f48e3cb4ec7cafcb0e',96,0);
INSERT INTO "metrics" VALUES('speed/step_ms',5.0395,1798747273845,'5e96b72e77ad47f48e3cb4ec7cafcb0e',96,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.14799,1798747273845,'5e96b72e77ad47f48e3cb4ec7cafcb0e',96,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',1587.5,1798747273845,'5e96b72e77ad47f48e3cb4ec7cafcb0e',96,0);
INSERT INTO "metrics" VALUES('train/loss',0.3620911,1798747273845,'5e96b72e77ad47f48e3cb4ec7cafcb0e',96,0);
INSERT INTO "metrics" VALUES('memory/host_mb',597.8,1798747273845,'5e96b72e77ad47f48e3cb4ec7cafcb0e',96,0);
INSERT INTO "metrics" VALUES('memory/weights_mb',0.00019073,1798747273845,'5e96b72e77ad47f48e3cb4ec7cafcb0e',96,0);
INSERT INTO "metrics" VALUES('memory/gradients_mb',0.00019073,1798747273845,'5e96b72e77ad47f48e3cb4ec7cafcb0e',96,0);
INSERT INTO "metrics" VALUES('memory/optimizer_mb',0.00019073,1798747273845,'5e96b72e77ad47f48e3cb4ec7cafcb0e',96,0);
INSERT INTO "metrics" VALUES('memory/peak_mb',0.00103,1798747273845,'5e96b72e77ad47f48e3cb4ec7cafcb0e',96,0);
INSERT INTO "metrics" VALUES('memory/activations_mb',0.00019455,1798747273845,'5e96b72e77ad47f48e3cb4ec7cafcb0e',96,0);
INSERT INTO "metrics" VALUES('speed/warmup_s',0.065737,1798747273845,'5e96b72e77ad47f48e3cb4ec7cafcb0e',96,0);
INSERT INTO "metrics" VALUES('val/accuracy',0.9583333,1798747273847,'5e96b72e77ad47f48e3cb4ec7cafcb0e',96,0);
INSERT INTO "metrics" VALUES('train/samples',96.0,1798747273847,'5e96b72e77ad47f48e3cb4ec7cafcb0e',96,0);
INSERT INTO "metrics" VALUES('train/seconds',0.1110925,1798747273847,'5e96b72e77ad47f48e3cb4ec7cafcb0e',96,0);
INSERT INTO "metrics" VALUES('check/gradient_error',3.868447e-08,1798747273847,'5e96b72e77ad47f48e3cb4ec7cafcb0e',96,0);
INSERT INTO "metrics" VALUES('check/weight_error',9.640536e-08,1798747273847,'5e96b72e77ad47f48e3cb4ec7cafcb0e',96,0);
INSERT INTO "metrics" VALUES('speed/mfu',3.974e-06,1798747273847,'5e96b72e77ad47f48e3cb4ec7cafcb0e',96,0);
INSERT INTO "metrics" VALUES('val_acc',0.7708333,1798747290042,'217728ba296d4178b146ef42207dbe0d',48,0);
INSERT INTO "metrics" VALUES('epoch',0.0,1798747290042,'217728ba296d4178b146ef42207dbe0d',48,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747290042,'217728ba296d4178b146ef42207dbe0d',48,0);
INSERT INTO "metrics" VALUES('val_acc',0.9375,1798747290228,'217728ba296d4178b146ef42207dbe0d',96,0);
INSERT INTO "metrics" VALUES('epoch',1.0,1798747290228,'217728ba296d4178b146ef42207dbe0d',96,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747290228,'217728ba296d4178b146ef42207dbe0d',96,0);
INSERT INTO "metrics" VALUES('speed/step_ms',2.6855,1798747290296,'217728ba296d4178b146ef42207dbe0d',96,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.24916,1798747290296,'217728ba296d4178b146ef42207dbe0d',96,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',2979.0,1798747290296,'217728ba296d4178b146ef42207dbe0d',96,0);
INSERT INTO "metrics" VALUES('train/loss',0.5955955,1798747290296,'217728ba296d4178b146ef42207dbe0d',96,0);
INSERT INTO "metrics" VALUES('memory/host_mb',667.8,1798747290296,'217728ba296d4178b146ef42207dbe0d',96,0);
INSERT INTO "metrics" VALUES('memory/weights_mb',0.00019073,1798747290296,'217728ba296d4178b146ef42207dbe0d',96,0);
INSERT INTO "metrics" VALUES('memory/gradients_mb',0.00019073,1798747290296,'217728ba296d4178b146ef42207dbe0d',96,0);
INSERT INTO "metrics" VALUES('memory/optimizer_mb',0.00019073,1798747290296,'217728ba296d4178b146ef42207dbe0d',96,0);
INSERT INTO "metrics" VALUES('memory/peak_mb',0.0011292,1798747290296,'217728ba296d4178b146ef42207dbe0d',96,0);
INSERT INTO "metrics" VALUES('memory/activations_mb',0.00032425,1798747290296,'217728ba296d4178b146ef42207dbe0d',96,0);
INSERT INTO "metrics" VALUES('speed/warmup_s',0.099573,1798747290296,'217728ba296d4178b146ef42207dbe0d',96,0);
INSERT INTO "metrics" VALUES('val/accuracy',0.9375,1798747290298,'217728ba296d4178b146ef42207dbe0d',96,0);
INSERT INTO "metrics" VALUES('train/samples',96.0,1798747290298,'217728ba296d4178b146ef42207dbe0d',96,0);
INSERT INTO "metrics" VALUES('train/seconds',0.1237423,1798747290298,'217728ba296d4178b146ef42207dbe0d',96,0);
INSERT INTO "metrics" VALUES('check/gradient_error',0.0,1798747290298,'217728ba296d4178b146ef42207dbe0d',96,0);
INSERT INTO "metrics" VALUES('check/weight_error',0.0,1798747290298,'217728ba296d4178b146ef42207dbe0d',96,0);
INSERT INTO "metrics" VALUES('speed/mfu',7.8798e-06,1798747290298,'217728ba296d4178b146ef42207dbe0d',96,0);
INSERT INTO "metrics" VALUES('val_acc',0.7708333,1798747290966,'7f13dd168d4b4c81a3e62983d5f0567c',48,0);
INSERT INTO "metrics" VALUES('epoch',0.0,1798747290966,'7f13dd168d4b4c81a3e62983d5f0567c',48,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747290966,'7f13dd168d4b4c81a3e62983d5f0567c',48,0);
INSERT INTO "metrics" VALUES('val_acc',0.9375,1798747291114,'7f13dd168d4b4c81a3e62983d5f0567c',96,0);
INSERT INTO "metrics" VALUES('epoch',1.0,1798747291114,'7f13dd168d4b4c81a3e62983d5f0567c',96,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747291115,'7f13dd168d4b4c81a3e62983d5f0567c',96,0);
INSERT INTO "metrics" VALUES('speed/step_ms',2.1886,1798747291177,'7f13dd168d4b4c81a3e62983d5f0567c',96,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.24902,1798747291177,'7f13dd168d4b4c81a3e62983d5f0567c',96,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',3655.4,1798747291177,'7f13dd168d4b4c81a3e62983d5f0567c',96,0);
INSERT INTO "metrics" VALUES('train/loss',0.5955956,1798747291177,'7f13dd168d4b4c81a3e62983d5f0567c',96,0);
INSERT INTO "metrics" VALUES('memory/host_mb',662.53,1798747291177,'7f13dd168d4b4c81a3e62983d5f0567c',96,0);
INSERT INTO "metrics" VALUES('memory/weights_mb',0.00019073,1798747291177,'7f13dd168d4b4c81a3e62983d5f0567c',96,0);
INSERT INTO "metrics" VALUES('memory/gradients_mb',0.00019073,1798747291177,'7f13dd168d4b4c81a3e62983d5f0567c',96,0);
INSERT INTO "metrics" VALUES('memory/optimizer_mb',0.00019073,1798747291177,'7f13dd168d4b4c81a3e62983d5f0567c',96,0);
INSERT INTO "metrics" VALUES('memory/peak_mb',0.0011292,1798747291177,'7f13dd168d4b4c81a3e62983d5f0567c',96,0);
INSERT INTO "metrics" VALUES('memory/activations_mb',0.00032425,1798747291177,'7f13dd168d4b4c81a3e62983d5f0567c',96,0);
INSERT INTO "metrics" VALUES('speed/warmup_s',0.080264,1798747291177,'7f13dd168d4b4c81a3e62983d5f0567c',96,0);
INSERT INTO "metrics" VALUES('val/accuracy',0.9375,1798747291179,'7f13dd168d4b4c81a3e62983d5f0567c',96,0);
INSERT INTO "metrics" VALUES('train/samples',96.0,1798747291179,'7f13dd168d4b4c81a3e62983d5f0567c',96,0);
INSERT INTO "metrics" VALUES('train/seconds',0.09996135,1798747291179,'7f13dd168d4b4c81a3e62983d5f0567c',96,0);
INSERT INTO "metrics" VALUES('check/gradient_error',0.0,1798747291179,'7f13dd168d4b4c81a3e62983d5f0567c',96,0);
INSERT INTO "metrics" VALUES('check/weight_error',7.558769e-08,1798747291179,'7f13dd168d4b4c81a3e62983d5f0567c',96,0);
INSERT INTO "metrics" VALUES('speed/mfu',9.7821e-06,1798747291179,'7f13dd168d4b4c81a3e62983d5f0567c',96,0);
INSERT INTO "metrics" VALUES('speed/step_ms',15.407,1798747316185,'110676f164a54a0aa94c5024228e220b',400,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.12569,1798747316185,'110676f164a54a0aa94c5024228e220b',400,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',519.24,1798747316185,'110676f164a54a0aa94c5024228e220b',400,0);
INSERT INTO "metrics" VALUES('train/loss',0.2860561,1798747316185,'110676f164a54a0aa94c5024228e220b',400,0);
INSERT INTO "metrics" VALUES('memory/host_mb',652.87,1798747316187,'110676f164a54a0aa94c5024228e220b',400,0);
INSERT INTO "metrics" VALUES('memory/weights_mb',0.00019073,1798747316187,'110676f164a54a0aa94c5024228e220b',400,0);
INSERT INTO "metrics" VALUES('memory/gradients_mb',0.00019073,1798747316187,'110676f164a54a0aa94c5024228e220b',400,0);
INSERT INTO "metrics" VALUES('memory/optimizer_mb',0.00019073,1798747316187,'110676f164a54a0aa94c5024228e220b',400,0);
INSERT INTO "metrics" VALUES('memory/peak_mb',0.00098419,1798747316187,'110676f164a54a0aa94c5024228e220b',400,0);
INSERT INTO "metrics" VALUES('memory/activations_mb',8.0109e-05,1798747316187,'110676f164a54a0aa94c5024228e220b',400,0);
INSERT INTO "metrics" VALUES('memory/host_mb',671.53,1798747300787,'9181d111cb804a6f9f6beb9b0701b107',0,0);
INSERT INTO "metrics" VALUES('memory/weights_mb',0.00019073,1798747300787,'9181d111cb804a6f9f6beb9b0701b107',0,0);
INSERT INTO "metrics" VALUES('memory/gradients_mb',0.00019073,1798747300787,'9181d111cb804a6f9f6beb9b0701b107',0,0);
INSERT INTO "metrics" VALUES('memory/optimizer_mb',0.00019073,1798747300787,'9181d111cb804a6f9f6beb9b0701b107',0,0);
INSERT INTO "metrics" VALUES('memory/peak_mb',0.00098419,1798747300787,'9181d111cb804a6f9f6beb9b0701b107',0,0);
INSERT INTO "metrics" VALUES('memory/activations_mb',8.0109e-05,1798747300787,'9181d111cb804a6f9f6beb9b0701b107',0,0);
INSERT INTO "metrics" VALUES('speed/warmup_s',0.084123,1798747300787,'9181d111cb804a6f9f6beb9b0701b107',0,0);
INSERT INTO "metrics" VALUES('train/samples_per_step',8.0,1798747300787,'9181d111cb804a6f9f6beb9b0701b107',0,0);
INSERT INTO "metrics" VALUES('train/steps_per_epoch',6.0,1798747300787,'9181d111cb804a6f9f6beb9b0701b107',0,0);
INSERT INTO "metrics" VALUES('train/planned_steps',18000.0,1798747300787,'9181d111cb804a6f9f6beb9b0701b107',0,0);
INSERT INTO "metrics" VALUES('memory/host_mb',657.46,1798747316821,'e746daf1c5a14b2786b1cfb84f6c6eae',0,0);
INSERT INTO "metrics" VALUES('memory/weights_mb',0.00019073,1798747316821,'e746daf1c5a14b2786b1cfb84f6c6eae',0,0);
INSERT INTO "metrics" VALUES('memory/gradients_mb',0.00019073,1798747316821,'e746daf1c5a14b2786b1cfb84f6c6eae',0,0);
INSERT INTO "metrics" VALUES('memory/optimizer_mb',0.00019073,1798747316821,'e746daf1c5a14b2786b1cfb84f6c6eae',0,0);
INSERT INTO "metrics" VALUES('memory/peak_mb',0.0011292,1798747316821,'e746daf1c5a14b2786b1cfb84f6c6eae',0,0);
INSERT INTO "metrics" VALUES('memory/activations_mb',0.00032425,1798747316821,'e746daf1c5a14b2786b1cfb84f6c6eae',0,0);
INSERT INTO "metrics" VALUES('speed/warmup_s',0.11201,1798747316821,'e746daf1c5a14b2786b1cfb84f6c6eae',0,0);
INSERT INTO "metrics" VALUES('train/samples_per_step',8.0,1798747316821,'e746daf1c5a14b2786b1cfb84f6c6eae',0,0);
INSERT INTO "metrics" VALUES('train/steps_per_epoch',6.0,1798747316821,'e746daf1c5a14b2786b1cfb84f6c6eae',0,0);
INSERT INTO "metrics" VALUES('train/planned_steps',18000.0,1798747316821,'e746daf1c5a14b2786b1cfb84f6c6eae',0,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',2276.7,1798747316821,'e746daf1c5a14b2786b1cfb84f6c6eae',0,0);
INSERT INTO "metrics" VALUES('tune/gain',1.7734,1798747316821,'e746daf1c5a14b2786b1cfb84f6c6eae',0,0);
INSERT INTO "metrics" VALUES('check/gradient_error',0.0,1798747320028,'8612b4fcdb1548f192adaa3e95724fed',0,0);
INSERT INTO "metrics" VALUES('check/weight_error',0.0,1798747320028,'8612b4fcdb1548f192adaa3e95724fed',0,0);
INSERT INTO "metrics" VALUES('val_acc',0.7708333,1798747320831,'f2727442ef294c45957a4949687ca34f',48,0);
INSERT INTO "metrics" VALUES('epoch',0.0,1798747320831,'f2727442ef294c45957a4949687ca34f',48,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747320831,'f2727442ef294c45957a4949687ca34f',48,0);
INSERT INTO "metrics" VALUES('val_acc',0.9375,1798747320956,'f2727442ef294c45957a4949687ca34f',96,0);
INSERT INTO "metrics" VALUES('epoch',1.0,1798747320956,'f2727442ef294c45957a4949687ca34f',96,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747320956,'f2727442ef294c45957a4949687ca34f',96,0);
INSERT INTO "metrics" VALUES('val_acc',0.9583333,1798747321023,'f2727442ef294c45957a4949687ca34f',144,0);
INSERT INTO "metrics" VALUES('epoch',2.0,1798747321023,'f2727442ef294c45957a4949687ca34f',144,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747321023,'f2727442ef294c45957a4949687ca34f',144,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747321159,'f2727442ef294c45957a4949687ca34f',192,0);
INSERT INTO "metrics" VALUES('epoch',3.0,1798747321159,'f2727442ef294c45957a4949687ca34f',192,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747321160,'f2727442ef294c45957a4949687ca34f',192,0);
INSERT INTO "metrics" VALUES('val_acc',0.9791667,1798747321240,'f2727442ef294c45957a4949687ca34f',240,0);
INSERT INTO "metrics" VALUES('epoch',4.0,1798747321240,'f2727442ef294c45957a4949687ca34f',240,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747321240,'f2727442ef294c45957a4949687ca34f',240,0);
INSERT INTO "metrics" VALUES('val_acc',0.9166667,1798747321305,'f2727442ef294c45957a4949687ca34f',288,0);
INSERT INTO "metrics" VALUES('epoch',5.0,1798747321305,'f2727442ef294c45957a4949687ca34f',288,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747321305,'f2727442ef294c45957a4949687ca34f',288,0);
INSERT INTO "metrics" VALUES('val_acc',0.9166667,1798747321366,'f2727442ef294c45957a4949687ca34f',336,0);
INSERT INTO "metrics" VALUES('epoch',6.0,1798747321366,'f2727442ef294c45957a4949687ca34f',336,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747321367,'f2727442ef294c45957a4949687ca34f',336,0);
INSERT INTO "metrics" VALUES('val_acc',0.9583333,1798747321490,'f2727442ef294c45957a4949687ca34f',384,0);
INSERT INTO "metrics" VALUES('epoch',7.0,1798747321490,'f2727442ef294c45957a4949687ca34f',384,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747321490,'f2727442ef294c45957a4949687ca34f',384,0);
INSERT INTO "metrics" VALUES('speed/step_ms',9.5754,1798747321527,'f2727442ef294c45957a4949687ca34f',400,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.072625,1798747321527,'f2727442ef294c45957a4949687ca34f',400,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',835.47,1798747321527,'f2727442ef294c45957a4949687ca34f',400,0);
INSERT INTO "metrics" VALUES('train/loss',0.2891195,1798747321527,'f2727442ef294c45957a4949687ca34f',400,0);
INSERT INTO "metrics" VALUES('val_acc',0.9791667,1798747321571,'f2727442ef294c45957a4949687ca34f',432,0);
INSERT INTO "metrics" VALUES('epoch',8.0,1798747321571,'f2727442ef294c45957a4949687ca34f',432,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747321572,'f2727442ef294c45957a4949687ca34f',432,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747321639,'f2727442ef294c45957a4949687ca34f',480,0);
INSERT INTO "metrics" VALUES('epoch',9.0,1798747321639,'f2727442ef294c45957a4949687ca34f',480,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747321639,'f2727442ef294c45957a4949687ca34f',480,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747321706,'f2727442ef294c45957a4949687ca34f',528,0);
INSERT INTO "metrics" VALUES('epoch',10.0,1798747321706,'f2727442ef294c45957a4949687ca34f',528,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747321707,'f2727442ef294c45957a4949687ca34f',528,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747321768,'f2727442ef294c45957a4949687ca34f',576,0);
INSERT INTO "metrics" VALUES('epoch',11.0,1798747321768,'f2727442ef294c45957a4949687ca34f',576,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747321768,'f2727442ef294c45957a4949687ca34f',576,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747321816,'f2727442ef294c45957a4949687ca34f',624,0);
INSERT INTO "metrics" VALUES('epoch',12.0,1798747321816,'f2727442ef294c45957a4949687ca34f',624,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747321816,'f2727442ef294c45957a4949687ca34f',624,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747321868,'f2727442ef294c45957a4949687ca34f',672,0);
INSERT INTO "metrics" VALUES('epoch',13.0,1798747321868,'f2727442ef294c45957a4949687ca34f',672,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747321868,'f2727442ef294c45957a4949687ca34f',672,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747321946,'f2727442ef294c45957a4949687ca34f',720,0);
INSERT INTO "metrics" VALUES('epoch',14.0,1798747321946,'f2727442ef294c45957a4949687ca34f',720,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747321946,'f2727442ef294c45957a4949687ca34f',720,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747322025,'f2727442ef294c45957a4949687ca34f',768,0);
INSERT INTO "metrics" VALUES('epoch',15.0,1798747322025,'f2727442ef294c45957a4949687ca34f',768,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747322025,'f2727442ef294c45957a4949687ca34f',768,0);
INSERT INTO "metrics" VALUES('speed/step_ms',8.9458,1798747322051,'f2727442ef294c45957a4949687ca34f',800,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.072113,1798747322051,'f2727442ef294c45957a4949687ca34f',800,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',894.28,1798747322051,'f2727442ef294c45957a4949687ca34f',800,0);
INSERT INTO "metrics" VALUES('train/loss',0.03743603,1798747322051,'f2727442ef294c45957a4949687ca34f',800,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747322068,'f2727442ef294c45957a4949687ca34f',816,0);
INSERT INTO "metrics" VALUES('epoch',16.0,1798747322068,'f2727442ef294c45957a4949687ca34f',816,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747322069,'f2727442ef294c45957a4949687ca34f',816,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747322104,'f2727442ef294c45957a4949687ca34f',864,0);
INSERT INTO "metrics" VALUES('epoch',17.0,1798747322104,'f2727442ef294c45957a4949687ca34f',864,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747322105,'f2727442ef294c45957a4949687ca34f',864,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747322135,'f2727442ef294c45957a4949687ca34f',912,0);
INSERT INTO "metrics" VALUES('epoch',18.0,1798747322135,'f2727442ef294c45957a4949687ca34f',912,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747322136,'f2727442ef294c45957a4949687ca34f',912,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747322167,'f2727442ef294c45957a4949687ca34f',960,0);
INSERT INTO "metrics" VALUES('epoch',19.0,1798747322167,'f2727442ef294c45957a4949687ca34f',960,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747322167,'f2727442ef294c45957a4949687ca34f',960,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747322198,'f2727442ef294c45957a4949687ca34f',1008,0);
INSERT INTO "metrics" VALUES('epoch',20.0,1798747322198,'f2727442ef294c45957a4949687ca34f',1008,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747322198,'f2727442ef294c45957a4949687ca34f',1008,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747322247,'f2727442ef294c45957a4949687ca34f',1056,0);
INSERT INTO "metrics" VALUES('epoch',21.0,1798747322247,'f2727442ef294c45957a4949687ca34f',1056,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747322247,'f2727442ef294c45957a4949687ca34f',1056,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747322281,'f2727442ef294c45957a4949687ca34f',1104,0);
INSERT INTO "metrics" VALUES('epoch',22.0,1798747322281,'f2727442ef294c45957a4949687ca34f',1104,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747322281,'f2727442ef294c45957a4949687ca34f',1104,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747322311,'f2727442ef294c45957a4949687ca34f',1152,0);
INSERT INTO "metrics" VALUES('epoch',23.0,1798747322311,'f2727442ef294c45957a4949687ca34f',1152,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747322312,'f2727442ef294c45957a4949687ca34f',1152,0);
INSERT INTO "metrics" VALUES('speed/step_ms',7.5882,1798747322343,'f2727442ef294c45957a4949687ca34f',1200,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.071867,1798747322343,'f2727442ef294c45957a4949687ca34f',1200,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',1054.3,1798747322343,'f2727442ef294c45957a4949687ca34f',1200,0);
INSERT INTO "metrics" VALUES('train/loss',0.003311132,1798747322343,'f2727442ef294c45957a4949687ca34f',1200,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747322349,'f2727442ef294c45957a4949687ca34f',1200,0);
INSERT INTO "metrics" VALUES('epoch',24.0,1798747322349,'f2727442ef294c45957a4949687ca34f',1200,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747322350,'f2727442ef294c45957a4949687ca34f',1200,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747322386,'f2727442ef294c45957a4949687ca34f',1248,0);
INSERT INTO "metrics" VALUES('epoch',25.0,1798747322386,'f2727442ef294c45957a4949687ca34f',1248,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747322386,'f2727442ef294c45957a4949687ca34f',1248,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747322422,'f2727442ef294c45957a4949687ca34f',1296,0);
INSERT INTO "metrics" VALUES('epoch',26.0,1798747322422,'f2727442ef294c45957a4949687ca34f',1296,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747322422,'f2727442ef294c45957a4949687ca34f',1296,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747322463,'f2727442ef294c45957a4949687ca34f',1344,0);
INSERT INTO "metrics" VALUES('epoch',27.0,1798747322463,'f2727442ef294c45957a4949687ca34f',1344,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747322464,'f2727442ef294c45957a4949687ca34f',1344,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747322496,'f2727442ef294c45957a4949687ca34f',1392,0);
INSERT INTO "metrics" VALUES('epoch',28.0,1798747322496,'f2727442ef294c45957a4949687ca34f',1392,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747322496,'f2727442ef294c45957a4949687ca34f',1392,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747322527,'f2727442ef294c45957a4949687ca34f',1440,0);
INSERT INTO "metrics" VALUES('epoch',29.0,1798747322527,'f2727442ef294c45957a4949687ca34f',1440,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747322528,'f2727442ef294c45957a4949687ca34f',1440,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747322563,'f2727442ef294c45957a4949687ca34f',1488,0);
INSERT INTO "metrics" VALUES('epoch',30.0,1798747322563,'f2727442ef294c45957a4949687ca34f',1488,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747322563,'f2727442ef294c45957a4949687ca34f',1488,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747322642,'f2727442ef294c45957a4949687ca34f',1536,0);
INSERT INTO "metrics" VALUES('epoch',31.0,1798747322642,'f2727442ef294c45957a4949687ca34f',1536,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747322642,'f2727442ef294c45957a4949687ca34f',1536,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747322702,'f2727442ef294c45957a4949687ca34f',1584,0);
INSERT INTO "metrics" VALUES('epoch',32.0,1798747322702,'f2727442ef294c45957a4949687ca34f',1584,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747322703,'f2727442ef294c45957a4949687ca34f',1584,0);
INSERT INTO "metrics" VALUES('speed/step_ms',7.124,1798747322719,'f2727442ef294c45957a4949687ca34f',1600,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.075427,1798747322719,'f2727442ef294c45957a4949687ca34f',1600,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',1123.0,1798747322719,'f2727442ef294c45957a4949687ca34f',1600,0);
INSERT INTO "metrics" VALUES('train/loss',0.001681819,1798747322719,'f2727442ef294c45957a4949687ca34f',1600,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747322751,'f2727442ef294c45957a4949687ca34f',1632,0);
INSERT INTO "metrics" VALUES('epoch',33.0,1798747322751,'f2727442ef294c45957a4949687ca34f',1632,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747322751,'f2727442ef294c45957a4949687ca34f',1632,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747322785,'f2727442ef294c45957a4949687ca34f',1680,0);
INSERT INTO "metrics" VALUES('epoch',34.0,1798747322785,'f2727442ef294c45957a4949687ca34f',1680,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747322786,'f2727442ef294c45957a4949687ca34f',1680,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747322834,'f2727442ef294c45957a4949687ca34f',1728,0);
INSERT INTO "metrics" VALUES('epoch',35.0,1798747322834,'f2727442ef294c45957a4949687ca34f',1728,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747322834,'f2727442ef294c45957a4949687ca34f',1728,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747322884,'f2727442ef294c45957a4949687ca34f',1776,0);
INSERT INTO "metrics" VALUES('epoch',36.0,1798747322884,'f2727442ef294c45957a4949687ca34f',1776,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747322884,'f2727442ef294c45957a4949687ca34f',1776,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747322940,'f2727442ef294c45957a4949687ca34f',1824,0);
INSERT INTO "metrics" VALUES('epoch',37.0,1798747322940,'f2727442ef294c45957a4949687ca34f',1824,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747322940,'f2727442ef294c45957a4949687ca34f',1824,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747322982,'f2727442ef294c45957a4949687ca34f',1872,0);
INSERT INTO "metrics" VALUES('epoch',38.0,1798747322982,'f2727442ef294c45957a4949687ca34f',1872,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747322983,'f2727442ef294c45957a4949687ca34f',1872,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747323015,'f2727442ef294c45957a4949687ca34f',1920,0);
INSERT INTO "metrics" VALUES('epoch',39.0,1798747323015,'f2727442ef294c45957a4949687ca34f',1920,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747323016,'f2727442ef294c45957a4949687ca34f',1920,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747323048,'f2727442ef294c45957a4949687ca34f',1968,0);
INSERT INTO "metrics" VALUES('epoch',40.0,1798747323048,'f2727442ef294c45957a4949687ca34f',1968,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747323048,'f2727442ef294c45957a4949687ca34f',1968,0);
INSERT INTO "metrics" VALUES('speed/step_ms',6.8934,1798747323076,'f2727442ef294c45957a4949687ca34f',2000,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.076015,1798747323076,'f2727442ef294c45957a4949687ca34f',2000,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',1160.5,1798747323076,'f2727442ef294c45957a4949687ca34f',2000,0);
INSERT INTO "metrics" VALUES('train/loss',0.001189906,1798747323076,'f2727442ef294c45957a4949687ca34f',2000,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747323091,'f2727442ef294c45957a4949687ca34f',2016,0);
INSERT INTO "metrics" VALUES('epoch',41.0,1798747323091,'f2727442ef294c45957a4949687ca34f',2016,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747323092,'f2727442ef294c45957a4949687ca34f',2016,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747323129,'f2727442ef294c45957a4949687ca34f',2064,0);
INSERT INTO "metrics" VALUES('epoch',42.0,1798747323129,'f2727442ef294c45957a4949687ca34f',2064,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747323129,'f2727442ef294c45957a4949687ca34f',2064,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747323161,'f2727442ef294c45957a4949687ca34f',2112,0);
INSERT INTO "metrics" VALUES('epoch',43.0,1798747323161,'f2727442ef294c45957a4949687ca34f',2112,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747323161,'f2727442ef294c45957a4949687ca34f',2112,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747323174,'f2727442ef294c45957a4949687ca34f',2120,0);
INSERT INTO "metrics" VALUES('epoch',44.0,1798747323174,'f2727442ef294c45957a4949687ca34f',2120,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747323175,'f2727442ef294c45957a4949687ca34f',2120,0);
INSERT INTO "metrics" VALUES('speed/step_ms',6.7882,1798747323211,'f2727442ef294c45957a4949687ca34f',2120,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.075886,1798747323211,'f2727442ef294c45957a4949687ca34f',2120,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',1178.5,1798747323211,'f2727442ef294c45957a4949687ca34f',2120,0);
INSERT INTO "metrics" VALUES('train/loss',0.0009891115,1798747323211,'f2727442ef294c45957a4949687ca34f',2120,0);
INSERT INTO "metrics" VALUES('memory/host_mb',652.46,1798747323211,'f2727442ef294c45957a4949687ca34f',2120,0);
INSERT INTO "metrics" VALUES('memory/weights_mb',0.00019073,1798747323211,'f2727442ef294c45957a4949687ca34f',2120,0);
INSERT INTO "metrics" VALUES('memory/gradients_mb',0.00019073,1798747323211,'f2727442ef294c45957a4949687ca34f',2120,0);
INSERT INTO "metrics" VALUES('memory/optimizer_mb',0.00019073,1798747323211,'f2727442ef294c45957a4949687ca34f',2120,0);
INSERT INTO "metrics" VALUES('memory/peak_mb',0.00098419,1798747323211,'f2727442ef294c45957a4949687ca34f',2120,0);
INSERT INTO "metrics" VALUES('memory/activations_mb',8.0109e-05,1798747323211,'f2727442ef294c45957a4949687ca34f',2120,0);
INSERT INTO "metrics" VALUES('speed/warmup_s',0.11254,1798747323211,'f2727442ef294c45957a4949687ca34f',2120,0);
INSERT INTO "metrics" VALUES('val/accuracy',1.0,1798747323213,'f2727442ef294c45957a4949687ca34f',2120,0);
INSERT INTO "metrics" VALUES('train/samples',2120.0,1798747323213,'f2727442ef294c45957a4949687ca34f',2120,0);
INSERT INTO "metrics" VALUES('train/seconds',1.891041,1798747323213,'f2727442ef294c45957a4949687ca34f',2120,0);
INSERT INTO "metrics" VALUES('train/first_loss',0.7436093,1798747323213,'f2727442ef294c45957a4949687ca34f',2120,0);
INSERT INTO "metrics" VALUES('train/late_loss',0.001514475,1798747323213,'f2727442ef294c45957a4949687ca34f',2120,0);
INSERT INTO "metrics" VALUES('val_acc',0.7708333,1798747323707,'f906372f2b80422cadb7ffe082fc9e94',48,0);
INSERT INTO "metrics" VALUES('epoch',0.0,1798747323707,'f906372f2b80422cadb7ffe082fc9e94',48,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747323707,'f906372f2b80422cadb7ffe082fc9e94',48,0);
INSERT INTO "metrics" VALUES('val_acc',0.9375,1798747323780,'f906372f2b80422cadb7ffe082fc9e94',96,0);
INSERT INTO "metrics" VALUES('epoch',1.0,1798747323780,'f906372f2b80422cadb7ffe082fc9e94',96,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747323780,'f906372f2b80422cadb7ffe082fc9e94',96,0);
INSERT INTO "metrics" VALUES('val_acc',0.9583333,1798747323796,'f906372f2b80422cadb7ffe082fc9e94',144,0);
INSERT INTO "metrics" VALUES('epoch',2.0,1798747323796,'f906372f2b80422cadb7ffe082fc9e94',144,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747323796,'f906372f2b80422cadb7ffe082fc9e94',144,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747323869,'f906372f2b80422cadb7ffe082fc9e94',192,0);
INSERT INTO "metrics" VALUES('epoch',3.0,1798747323869,'f906372f2b80422cadb7ffe082fc9e94',192,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747323869,'f906372f2b80422cadb7ffe082fc9e94',192,0);
INSERT INTO "metrics" VALUES('val_acc',0.9791667,1798747323884,'f906372f2b80422cadb7ffe082fc9e94',240,0);
INSERT INTO "metrics" VALUES('epoch',4.0,1798747323884,'f906372f2b80422cadb7ffe082fc9e94',240,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747323884,'f906372f2b80422cadb7ffe082fc9e94',240,0);
INSERT INTO "metrics" VALUES('val_acc',0.9166667,1798747323901,'f906372f2b80422cadb7ffe082fc9e94',288,0);
INSERT INTO "metrics" VALUES('epoch',5.0,1798747323901,'f906372f2b80422cadb7ffe082fc9e94',288,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747323901,'f906372f2b80422cadb7ffe082fc9e94',288,0);
INSERT INTO "metrics" VALUES('val_acc',0.9166667,1798747323915,'f906372f2b80422cadb7ffe082fc9e94',336,0);
INSERT INTO "metrics" VALUES('epoch',6.0,1798747323915,'f906372f2b80422cadb7ffe082fc9e94',336,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747323916,'f906372f2b80422cadb7ffe082fc9e94',336,0);
INSERT INTO "metrics" VALUES('val_acc',0.9583333,1798747323987,'f906372f2b80422cadb7ffe082fc9e94',384,0);
INSERT INTO "metrics" VALUES('epoch',7.0,1798747323987,'f906372f2b80422cadb7ffe082fc9e94',384,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747323988,'f906372f2b80422cadb7ffe082fc9e94',384,0);
INSERT INTO "metrics" VALUES('speed/step_ms',1.6182,1798747323993,'f906372f2b80422cadb7ffe082fc9e94',400,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.22849,1798747323993,'f906372f2b80422cadb7ffe082fc9e94',400,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',4943.8,1798747323993,'f906372f2b80422cadb7ffe082fc9e94',400,0);
INSERT INTO "metrics" VALUES('train/loss',0.2891195,1798747323993,'f906372f2b80422cadb7ffe082fc9e94',400,0);
INSERT INTO "metrics" VALUES('val_acc',0.9791667,1798747324007,'f906372f2b80422cadb7ffe082fc9e94',432,0);
INSERT INTO "metrics" VALUES('epoch',8.0,1798747324007,'f906372f2b80422cadb7ffe082fc9e94',432,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324007,'f906372f2b80422cadb7ffe082fc9e94',432,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324025,'f906372f2b80422cadb7ffe082fc9e94',480,0);
INSERT INTO "metrics" VALUES('epoch',9.0,1798747324025,'f906372f2b80422cadb7ffe082fc9e94',480,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324025,'f906372f2b80422cadb7ffe082fc9e94',480,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324044,'f906372f2b80422cadb7ffe082fc9e94',528,0);
INSERT INTO "metrics" VALUES('epoch',10.0,1798747324044,'f906372f2b80422cadb7ffe082fc9e94',528,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324044,'f906372f2b80422cadb7ffe082fc9e94',528,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324063,'f906372f2b80422cadb7ffe082fc9e94',576,0);
INSERT INTO "metrics" VALUES('epoch',11.0,1798747324063,'f906372f2b80422cadb7ffe082fc9e94',576,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324063,'f906372f2b80422cadb7ffe082fc9e94',576,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324080,'f906372f2b80422cadb7ffe082fc9e94',624,0);
INSERT INTO "metrics" VALUES('epoch',12.0,1798747324080,'f906372f2b80422cadb7ffe082fc9e94',624,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324080,'f906372f2b80422cadb7ffe082fc9e94',624,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324099,'f906372f2b80422cadb7ffe082fc9e94',672,0);
INSERT INTO "metrics" VALUES('epoch',13.0,1798747324099,'f906372f2b80422cadb7ffe082fc9e94',672,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324099,'f906372f2b80422cadb7ffe082fc9e94',672,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324116,'f906372f2b80422cadb7ffe082fc9e94',720,0);
INSERT INTO "metrics" VALUES('epoch',14.0,1798747324116,'f906372f2b80422cadb7ffe082fc9e94',720,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324117,'f906372f2b80422cadb7ffe082fc9e94',720,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324190,'f906372f2b80422cadb7ffe082fc9e94',768,0);
INSERT INTO "metrics" VALUES('epoch',15.0,1798747324190,'f906372f2b80422cadb7ffe082fc9e94',768,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324190,'f906372f2b80422cadb7ffe082fc9e94',768,0);
INSERT INTO "metrics" VALUES('speed/step_ms',1.6226,1798747324196,'f906372f2b80422cadb7ffe082fc9e94',800,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.22355,1798747324196,'f906372f2b80422cadb7ffe082fc9e94',800,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',4930.3,1798747324196,'f906372f2b80422cadb7ffe082fc9e94',800,0);
INSERT INTO "metrics" VALUES('train/loss',0.03743599,1798747324196,'f906372f2b80422cadb7ffe082fc9e94',800,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324204,'f906372f2b80422cadb7ffe082fc9e94',816,0);
INSERT INTO "metrics" VALUES('epoch',16.0,1798747324204,'f906372f2b80422cadb7ffe082fc9e94',816,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324205,'f906372f2b80422cadb7ffe082fc9e94',816,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324219,'f906372f2b80422cadb7ffe082fc9e94',864,0);
INSERT INTO "metrics" VALUES('epoch',17.0,1798747324219,'f906372f2b80422cadb7ffe082fc9e94',864,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324219,'f906372f2b80422cadb7ffe082fc9e94',864,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324236,'f906372f2b80422cadb7ffe082fc9e94',912,0);
INSERT INTO "metrics" VALUES('epoch',18.0,1798747324236,'f906372f2b80422cadb7ffe082fc9e94',912,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324237,'f906372f2b80422cadb7ffe082fc9e94',912,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324254,'f906372f2b80422cadb7ffe082fc9e94',960,0);
INSERT INTO "metrics" VALUES('epoch',19.0,1798747324254,'f906372f2b80422cadb7ffe082fc9e94',960,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324254,'f906372f2b80422cadb7ffe082fc9e94',960,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324269,'f906372f2b80422cadb7ffe082fc9e94',1008,0);
INSERT INTO "metrics" VALUES('epoch',20.0,1798747324269,'f906372f2b80422cadb7ffe082fc9e94',1008,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324269,'f906372f2b80422cadb7ffe082fc9e94',1008,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324284,'f906372f2b80422cadb7ffe082fc9e94',1056,0);
INSERT INTO "metrics" VALUES('epoch',21.0,1798747324284,'f906372f2b80422cadb7ffe082fc9e94',1056,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324284,'f906372f2b80422cadb7ffe082fc9e94',1056,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324299,'f906372f2b80422cadb7ffe082fc9e94',1104,0);
INSERT INTO "metrics" VALUES('epoch',22.0,1798747324299,'f906372f2b80422cadb7ffe082fc9e94',1104,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324300,'f906372f2b80422cadb7ffe082fc9e94',1104,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324313,'f906372f2b80422cadb7ffe082fc9e94',1152,0);
INSERT INTO "metrics" VALUES('epoch',23.0,1798747324313,'f906372f2b80422cadb7ffe082fc9e94',1152,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324313,'f906372f2b80422cadb7ffe082fc9e94',1152,0);
INSERT INTO "metrics" VALUES('speed/step_ms',1.5271,1798747324322,'f906372f2b80422cadb7ffe082fc9e94',1200,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.22183,1798747324322,'f906372f2b80422cadb7ffe082fc9e94',1200,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',5238.5,1798747324322,'f906372f2b80422cadb7ffe082fc9e94',1200,0);
INSERT INTO "metrics" VALUES('train/loss',0.003311133,1798747324322,'f906372f2b80422cadb7ffe082fc9e94',1200,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324327,'f906372f2b80422cadb7ffe082fc9e94',1200,0);
INSERT INTO "metrics" VALUES('epoch',24.0,1798747324327,'f906372f2b80422cadb7ffe082fc9e94',1200,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324328,'f906372f2b80422cadb7ffe082fc9e94',1200,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324343,'f906372f2b80422cadb7ffe082fc9e94',1248,0);
INSERT INTO "metrics" VALUES('epoch',25.0,1798747324343,'f906372f2b80422cadb7ffe082fc9e94',1248,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324343,'f906372f2b80422cadb7ffe082fc9e94',1248,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324358,'f906372f2b80422cadb7ffe082fc9e94',1296,0);
INSERT INTO "metrics" VALUES('epoch',26.0,1798747324358,'f906372f2b80422cadb7ffe082fc9e94',1296,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324359,'f906372f2b80422cadb7ffe082fc9e94',1296,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324372,'f906372f2b80422cadb7ffe082fc9e94',1344,0);
INSERT INTO "metrics" VALUES('epoch',27.0,1798747324372,'f906372f2b80422cadb7ffe082fc9e94',1344,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324372,'f906372f2b80422cadb7ffe082fc9e94',1344,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324386,'f906372f2b80422cadb7ffe082fc9e94',1392,0);
INSERT INTO "metrics" VALUES('epoch',28.0,1798747324386,'f906372f2b80422cadb7ffe082fc9e94',1392,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324386,'f906372f2b80422cadb7ffe082fc9e94',1392,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324401,'f906372f2b80422cadb7ffe082fc9e94',1440,0);
INSERT INTO "metrics" VALUES('epoch',29.0,1798747324401,'f906372f2b80422cadb7ffe082fc9e94',1440,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324402,'f906372f2b80422cadb7ffe082fc9e94',1440,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324418,'f906372f2b80422cadb7ffe082fc9e94',1488,0);
INSERT INTO "metrics" VALUES('epoch',30.0,1798747324418,'f906372f2b80422cadb7ffe082fc9e94',1488,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324419,'f906372f2b80422cadb7ffe082fc9e94',1488,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324495,'f906372f2b80422cadb7ffe082fc9e94',1536,0);
INSERT INTO "metrics" VALUES('epoch',31.0,1798747324495,'f906372f2b80422cadb7ffe082fc9e94',1536,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324495,'f906372f2b80422cadb7ffe082fc9e94',1536,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324512,'f906372f2b80422cadb7ffe082fc9e94',1584,0);
INSERT INTO "metrics" VALUES('epoch',32.0,1798747324512,'f906372f2b80422cadb7ffe082fc9e94',1584,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324513,'f906372f2b80422cadb7ffe082fc9e94',1584,0);
INSERT INTO "metrics" VALUES('speed/step_ms',1.4971,1798747324518,'f906372f2b80422cadb7ffe082fc9e94',1600,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.22026,1798747324518,'f906372f2b80422cadb7ffe082fc9e94',1600,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',5343.6,1798747324518,'f906372f2b80422cadb7ffe082fc9e94',1600,0);
INSERT INTO "metrics" VALUES('train/loss',0.00168182,1798747324518,'f906372f2b80422cadb7ffe082fc9e94',1600,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324531,'f906372f2b80422cadb7ffe082fc9e94',1632,0);
INSERT INTO "metrics" VALUES('epoch',33.0,1798747324531,'f906372f2b80422cadb7ffe082fc9e94',1632,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324532,'f906372f2b80422cadb7ffe082fc9e94',1632,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324550,'f906372f2b80422cadb7ffe082fc9e94',1680,0);
INSERT INTO "metrics" VALUES('epoch',34.0,1798747324550,'f906372f2b80422cadb7ffe082fc9e94',1680,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324550,'f906372f2b80422cadb7ffe082fc9e94',1680,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324569,'f906372f2b80422cadb7ffe082fc9e94',1728,0);
INSERT INTO "metrics" VALUES('epoch',35.0,1798747324569,'f906372f2b80422cadb7ffe082fc9e94',1728,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324569,'f906372f2b80422cadb7ffe082fc9e94',1728,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324589,'f906372f2b80422cadb7ffe082fc9e94',1776,0);
INSERT INTO "metrics" VALUES('epoch',36.0,1798747324589,'f906372f2b80422cadb7ffe082fc9e94',1776,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324589,'f906372f2b80422cadb7ffe082fc9e94',1776,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324606,'f906372f2b80422cadb7ffe082fc9e94',1824,0);
INSERT INTO "metrics" VALUES('epoch',37.0,1798747324606,'f906372f2b80422cadb7ffe082fc9e94',1824,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324606,'f906372f2b80422cadb7ffe082fc9e94',1824,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324624,'f906372f2b80422cadb7ffe082fc9e94',1872,0);
INSERT INTO "metrics" VALUES('epoch',38.0,1798747324624,'f906372f2b80422cadb7ffe082fc9e94',1872,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324624,'f906372f2b80422cadb7ffe082fc9e94',1872,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324643,'f906372f2b80422cadb7ffe082fc9e94',1920,0);
INSERT INTO "metrics" VALUES('epoch',39.0,1798747324643,'f906372f2b80422cadb7ffe082fc9e94',1920,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324644,'f906372f2b80422cadb7ffe082fc9e94',1920,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324661,'f906372f2b80422cadb7ffe082fc9e94',1968,0);
INSERT INTO "metrics" VALUES('epoch',40.0,1798747324661,'f906372f2b80422cadb7ffe082fc9e94',1968,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324661,'f906372f2b80422cadb7ffe082fc9e94',1968,0);
INSERT INTO "metrics" VALUES('speed/step_ms',1.5257,1798747324667,'f906372f2b80422cadb7ffe082fc9e94',2000,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.22073,1798747324667,'f906372f2b80422cadb7ffe082fc9e94',2000,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',5243.6,1798747324667,'f906372f2b80422cadb7ffe082fc9e94',2000,0);
INSERT INTO "metrics" VALUES('train/loss',0.001189906,1798747324667,'f906372f2b80422cadb7ffe082fc9e94',2000,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324676,'f906372f2b80422cadb7ffe082fc9e94',2016,0);
INSERT INTO "metrics" VALUES('epoch',41.0,1798747324676,'f906372f2b80422cadb7ffe082fc9e94',2016,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324677,'f906372f2b80422cadb7ffe082fc9e94',2016,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324699,'f906372f2b80422cadb7ffe082fc9e94',2064,0);
INSERT INTO "metrics" VALUES('epoch',42.0,1798747324699,'f906372f2b80422cadb7ffe082fc9e94',2064,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324699,'f906372f2b80422cadb7ffe082fc9e94',2064,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324720,'f906372f2b80422cadb7ffe082fc9e94',2112,0);
INSERT INTO "metrics" VALUES('epoch',43.0,1798747324720,'f906372f2b80422cadb7ffe082fc9e94',2112,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324720,'f906372f2b80422cadb7ffe082fc9e94',2112,0);
INSERT INTO "metrics" VALUES('val_acc',1.0,1798747324731,'f906372f2b80422cadb7ffe082fc9e94',2120,0);
INSERT INTO "metrics" VALUES('epoch',44.0,1798747324731,'f906372f2b80422cadb7ffe082fc9e94',2120,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798747324731,'f906372f2b80422cadb7ffe082fc9e94',2120,0);
INSERT INTO "metrics" VALUES('speed/step_ms',1.5508,1798747324792,'f906372f2b80422cadb7ffe082fc9e94',2120,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.22151,1798747324792,'f906372f2b80422cadb7ffe082fc9e94',2120,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',5158.8,1798747324792,'f906372f2b80422cadb7ffe082fc9e94',2120,0);
INSERT INTO "metrics" VALUES('train/loss',0.0009891135,1798747324792,'f906372f2b80422cadb7ffe082fc9e94',2120,0);
INSERT INTO "metrics" VALUES('memory/host_mb',638.04,1798747324792,'f906372f2b80422cadb7ffe082fc9e94',2120,0);
INSERT INTO "metrics" VALUES('memory/weights_mb',0.00019073,1798747324792,'f906372f2b80422cadb7ffe082fc9e94',2120,0);
INSERT INTO "metrics" VALUES('memory/gradients_mb',0.00019073,1798747324792,'f906372f2b80422cadb7ffe082fc9e94',2120,0);
INSERT INTO "metrics" VALUES('memory/optimizer_mb',0.00019073,1798747324792,'f906372f2b80422cadb7ffe082fc9e94',2120,0);
INSERT INTO "metrics" VALUES('memory/peak_mb',0.0011292,1798747324792,'f906372f2b80422cadb7ffe082fc9e94',2120,0);
INSERT INTO "metrics" VALUES('memory/activations_mb',0.00032425,1798747324792,'f906372f2b80422cadb7ffe082fc9e94',2120,0);
INSERT INTO "metrics" VALUES('speed/warmup_s',0.073493,1798747324792,'f906372f2b80422cadb7ffe082fc9e94',2120,0);
INSERT INTO "metrics" VALUES('val/accuracy',1.0,1798747324794,'f906372f2b80422cadb7ffe082fc9e94',2120,0);
INSERT INTO "metrics" VALUES('train/samples',2120.0,1798747324794,'f906372f2b80422cadb7ffe082fc9e94',2120,0);
INSERT INTO "metrics" VALUES('train/seconds',0.4797902,1798747324794,'f906372f2b80422cadb7ffe082fc9e94',2120,0);
INSERT INTO "metrics" VALUES('train/first_loss',0.7436093,1798747324794,'f906372f2b80422cadb7ffe082fc9e94',2120,0);
INSERT INTO "metrics" VALUES('train/late_loss',0.001514475,1798747324794,'f906372f2b80422cadb7ffe082fc9e94',2120,0);
INSERT INTO "metrics" VALUES('memory/host_mb',671.53,1798747332517,'caa96a994c984b4985049f9856934f2c',0,0);
INSERT INTO "metrics" VALUES('memory/weights_mb',0.00019073,1798747332517,'caa96a994c984b4985049f9856934f2c',0,0);
INSERT INTO "metrics" VALUES('memory/gradients_mb',0.00019073,1798747332517,'caa96a994c984b4985049f9856934f2c',0,0);
INSERT INTO "metrics" VALUES('memory/optimizer_mb',0.00019073,1798747332517,'caa96a994c984b4985049f9856934f2c',0,0);
INSERT INTO "metrics" VALUES('memory/peak_mb',0.00098419,1798747332517,'caa96a994c984b4985049f9856934f2c',0,0);
INSERT INTO "metrics" VALUES('memory/activations_mb',8.0109e-05,1798747332517,'caa96a994c984b4985049f9856934f2c',0,0);
INSERT INTO "metrics" VALUES('speed/warmup_s',0.084123,1798747332517,'caa96a994c984b4985049f9856934f2c',0,0);
INSERT INTO "metrics" VALUES('train/samples_per_step',8.0,1798747332517,'caa96a994c984b4985049f9856934f2c',0,0);
INSERT INTO "metrics" VALUES('train/steps_per_epoch',6.0,1798747332517,'caa96a994c984b4985049f9856934f2c',0,0);
INSERT INTO "metrics" VALUES('train/planned_steps',18000.0,1798747332517,'caa96a994c984b4985049f9856934f2c',0,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',1433.1,1798747332517,'caa96a994c984b4985049f9856934f2c',0,0);
INSERT INTO "metrics" VALUES('bench/rounds',14.0,1798747332517,'caa96a994c984b4985049f9856934f2c',0,0);
INSERT INTO "metrics" VALUES('memory/host_mb',657.46,1798747332520,'397b758c287840dfb04bc8eb346d3b03',0,0);
INSERT INTO "metrics" VALUES('memory/weights_mb',0.00019073,1798747332520,'397b758c287840dfb04bc8eb346d3b03',0,0);
INSERT INTO "metrics" VALUES('memory/gradients_mb',0.00019073,1798747332520,'397b758c287840dfb04bc8eb346d3b03',0,0);
INSERT INTO "metrics" VALUES('memory/optimizer_mb',0.00019073,1798747332520,'397b758c287840dfb04bc8eb346d3b03',0,0);
INSERT INTO "metrics" VALUES('memory/peak_mb',0.0011292,1798747332520,'397b758c287840dfb04bc8eb346d3b03',0,0);
INSERT INTO "metrics" VALUES('memory/activations_mb',0.00032425,1798747332520,'397b758c287840dfb04bc8eb346d3b03',0,0);
INSERT INTO "metrics" VALUES('speed/warmup_s',0.11201,1798747332520,'397b758c287840dfb04bc8eb346d3b03',0,0);
INSERT INTO "metrics" VALUES('train/samples_per_step',8.0,1798747332520,'397b758c287840dfb04bc8eb346d3b03',0,0);
INSERT INTO "metrics" VALUES('train/steps_per_epoch',6.0,1798747332520,'397b758c287840dfb04bc8eb346d3b03',0,0);
INSERT INTO "metrics" VALUES('train/planned_steps',18000.0,1798747332520,'397b758c287840dfb04bc8eb346d3b03',0,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',6291.3,1798747332520,'397b758c287840dfb04bc8eb346d3b03',0,0);
INSERT INTO "metrics" VALUES('tune/gain',1.7734,1798747332520,'397b758c287840dfb04bc8eb346d3b03',0,0);
INSERT INTO "metrics" VALUES('bench/rounds',14.0,1798747332520,'397b758c287840dfb04bc8eb346d3b03',0,0);
INSERT INTO "metrics" VALUES('bench/speedup',4.3899,1798747332520,'397b758c287840dfb04bc8eb346d3b03',0,0);
INSERT INTO "metrics" VALUES('bench/speedup_low',4.1513,1798747332520,'397b758c287840dfb04bc8eb346d3b03',0,0);
INSERT INTO "metrics" VALUES('bench/speedup_high',4.6422,1798747332520,'397b758c287840dfb04bc8eb346d3b03',0,0);
CREATE TABLE "model_definitions" (
	model_definition_id VARCHAR(36) NOT NULL, 
	name VARCHAR(255) NOT NULL, 
	secret_id VARCHAR(36), 
	provider VARCHAR(64) NOT NULL, 
	model_name VARCHAR(256) NOT NULL, 
	created_by VARCHAR(255), 
	created_at BIGINT NOT NULL, 
	last_updated_by VARCHAR(255), 
	last_updated_at BIGINT NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT model_definitions_pk PRIMARY KEY (model_definition_id), 
	CONSTRAINT fk_model_definitions_secret_id FOREIGN KEY(secret_id) REFERENCES secrets (secret_id) ON DELETE SET NULL, 
	CONSTRAINT uq_model_definitions_workspace_name UNIQUE (workspace, name)
);
CREATE TABLE "model_version_tags" (
	"key" VARCHAR(250) NOT NULL, 
	value TEXT, 
	name VARCHAR(256) NOT NULL, 
	version INTEGER NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT model_version_tag_pk PRIMARY KEY (workspace, "key", name, version), 
	CONSTRAINT fk_model_version_tags_model_versions FOREIGN KEY(workspace, name, version) REFERENCES model_versions (workspace, name, version) ON UPDATE CASCADE
);
CREATE TABLE "model_versions" (
	name VARCHAR(256) NOT NULL, 
	version INTEGER NOT NULL, 
	creation_time BIGINT, 
	last_updated_time BIGINT, 
	description VARCHAR(5000), 
	user_id VARCHAR(256), 
	current_stage VARCHAR(20), 
	source VARCHAR(500), 
	run_id VARCHAR(32), 
	status VARCHAR(20), 
	status_message VARCHAR(500), 
	run_link VARCHAR(500), 
	storage_location VARCHAR(500), 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT model_version_pk PRIMARY KEY (workspace, name, version), 
	CONSTRAINT fk_model_versions_registered_models FOREIGN KEY(workspace, name) REFERENCES registered_models (workspace, name) ON UPDATE CASCADE
);
CREATE TABLE online_scoring_configs (
	online_scoring_config_id VARCHAR(36) NOT NULL, 
	scorer_id VARCHAR(36) NOT NULL, 
	sample_rate FLOAT NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	filter_string TEXT, 
	CONSTRAINT online_scoring_config_pk PRIMARY KEY (online_scoring_config_id), 
	CONSTRAINT fk_online_scoring_configs_scorer_id FOREIGN KEY(scorer_id) REFERENCES scorers (scorer_id) ON DELETE CASCADE, 
	CONSTRAINT fk_online_scoring_configs_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id)
);
CREATE TABLE "params" (
	"key" VARCHAR(250) NOT NULL, 
	value VARCHAR(8000) NOT NULL, 
	run_uuid VARCHAR(32) NOT NULL, 
	CONSTRAINT param_pk PRIMARY KEY ("key", run_uuid), 
	FOREIGN KEY(run_uuid) REFERENCES runs (run_uuid)
);
INSERT INTO "params" VALUES('recipe','custom','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('recipe.target','/project/project.py:build','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('seed','0','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('max_steps','null','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('max_epochs','2','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('memory_budget','null','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('precision','fp32','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('channels_last','false','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('trim_padding','false','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('checkpointing','none','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('batch_size','null','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('micro_batch_size','null','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('compile','none','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('fused_optimizer','false','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('cudnn_benchmark','true','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('attention','auto','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('allocator','default','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('threads','null','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('accelerator','cpu','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('devices','null','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('num_nodes','1','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('strategy','ddp','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('tensor_parallel','1','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('loader','torch','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('workers','null','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('prefetch','null','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('cache','none','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('transforms','original','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('pin_memory','null','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('persistent_workers','null','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('applied.precision','fp32','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('applied.channels_last','false','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('applied.trim_padding','false','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('applied.checkpointing','none','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('applied.batch_size','8','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('applied.micro_batch_size','8','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('applied.compile','none','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('applied.fused_optimizer','false','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('applied.cudnn_benchmark','false','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('applied.attention','auto','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('applied.allocator','default','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('applied.threads','2','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('applied.accelerator','cpu','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('applied.devices','1','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('applied.num_nodes','1','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('applied.strategy','ddp','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('applied.tensor_parallel','1','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('applied.loader','torch','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('applied.workers','0','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('applied.prefetch','null','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('applied.cache','none','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('applied.transforms','original','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('applied.pin_memory','false','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('applied.persistent_workers','false','f622b55818254740971476ac9f121bc7');
INSERT INTO "params" VALUES('recipe','custom','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('recipe.target','/project/project.py:build','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('seed','1','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('max_steps','null','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('max_epochs','2','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('memory_budget','null','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('precision','fp32','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('channels_last','false','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('trim_padding','false','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('checkpointing','none','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('batch_size','null','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('micro_batch_size','null','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('compile','none','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('fused_optimizer','false','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('cudnn_benchmark','true','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('attention','auto','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('allocator','default','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('threads','null','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('accelerator','cpu','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('devices','null','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('num_nodes','1','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('strategy','ddp','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('tensor_parallel','1','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('loader','torch','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('workers','null','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('prefetch','null','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('cache','none','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('transforms','original','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('pin_memory','null','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('persistent_workers','null','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('applied.precision','fp32','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('applied.channels_last','false','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('applied.trim_padding','false','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('applied.checkpointing','none','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('applied.batch_size','8','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('applied.micro_batch_size','8','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('applied.compile','none','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('applied.fused_optimizer','false','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('applied.cudnn_benchmark','false','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('applied.attention','auto','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('applied.allocator','default','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('applied.threads','2','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('applied.accelerator','cpu','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('applied.devices','1','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('applied.num_nodes','1','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('applied.strategy','ddp','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('applied.tensor_parallel','1','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('applied.loader','torch','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('applied.workers','0','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('applied.prefetch','null','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('applied.cache','none','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('applied.transforms','original','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('applied.pin_memory','false','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('applied.persistent_workers','false','ce81033818694df1aae4ccb751d85106');
INSERT INTO "params" VALUES('recipe','custom','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('recipe.target','/project/project.py:build','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('seed','0','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('max_steps','null','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('max_epochs','2','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('memory_budget','null','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('precision','fp32','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('channels_last','false','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('trim_padding','false','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('checkpointing','none','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('batch_size','null','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('micro_batch_size','4','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('compile','none','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('fused_optimizer','false','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('cudnn_benchmark','true','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('attention','auto','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('allocator','default','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('threads','null','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('accelerator','cpu','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('devices','null','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('num_nodes','1','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('strategy','ddp','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('tensor_parallel','1','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('loader','torch','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('workers','null','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('prefetch','null','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('cache','none','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('transforms','original','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('pin_memory','null','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('persistent_workers','null','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('applied.precision','fp32','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('applied.channels_last','false','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('applied.trim_padding','false','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('applied.checkpointing','none','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('applied.batch_size','8','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('applied.micro_batch_size','4','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('applied.compile','none','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('applied.fused_optimizer','false','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('applied.cudnn_benchmark','false','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('applied.attention','auto','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('applied.allocator','default','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('applied.threads','2','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('applied.accelerator','cpu','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('applied.devices','1','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('applied.num_nodes','1','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('applied.strategy','ddp','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('applied.tensor_parallel','1','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('applied.loader','torch','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('applied.workers','0','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('applied.prefetch','null','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('applied.cache','none','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('applied.transforms','original','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('applied.pin_memory','false','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('applied.persistent_workers','false','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "params" VALUES('recipe','custom','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('recipe.target','/project/project.py:build','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('seed','1','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('max_steps','null','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('max_epochs','2','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('memory_budget','null','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('precision','fp32','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('channels_last','false','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('trim_padding','false','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('checkpointing','none','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('batch_size','null','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('micro_batch_size','4','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('compile','none','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('fused_optimizer','false','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('cudnn_benchmark','true','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('attention','auto','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('allocator','default','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('threads','null','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('accelerator','cpu','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('devices','null','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('num_nodes','1','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('strategy','ddp','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('tensor_parallel','1','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('loader','torch','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('workers','null','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('prefetch','null','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('cache','none','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('transforms','original','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('pin_memory','null','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('persistent_workers','null','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('applied.precision','fp32','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('applied.channels_last','false','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('applied.trim_padding','false','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('applied.checkpointing','none','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('applied.batch_size','8','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('applied.micro_batch_size','4','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('applied.compile','none','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('applied.fused_optimizer','false','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('applied.cudnn_benchmark','false','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('applied.attention','auto','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('applied.allocator','default','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('applied.threads','2','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('applied.accelerator','cpu','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('applied.devices','1','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('applied.num_nodes','1','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('applied.strategy','ddp','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('applied.tensor_parallel','1','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('applied.loader','torch','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('applied.workers','0','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('applied.prefetch','null','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('applied.cache','none','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('applied.transforms','original','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('applied.pin_memory','false','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('applied.persistent_workers','false','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "params" VALUES('recipe','command','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('command','python train.py --api-key ''***''','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('seed','0','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('max_steps','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('max_epochs','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('memory_budget','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('precision','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('channels_last','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('trim_padding','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('checkpointing','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('batch_size','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('micro_batch_size','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('compile','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('fused_optimizer','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('cudnn_benchmark','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('attention','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('allocator','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('threads','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('accelerator','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('devices','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('num_nodes','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('strategy','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('tensor_parallel','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('loader','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('workers','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('prefetch','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('cache','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('transforms','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('pin_memory','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('persistent_workers','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('applied.precision','fp32','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('applied.channels_last','false','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('applied.trim_padding','false','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('applied.checkpointing','none','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('applied.batch_size','8','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('applied.micro_batch_size','8','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('applied.compile','none','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('applied.fused_optimizer','false','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('applied.cudnn_benchmark','false','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('applied.attention','auto','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('applied.allocator','default','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('applied.threads','2','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('applied.accelerator','cpu','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('applied.devices','1','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('applied.num_nodes','1','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('applied.strategy','ddp','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('applied.tensor_parallel','1','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('applied.loader','torch','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('applied.workers','0','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('applied.prefetch','null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('applied.cache','none','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('applied.transforms','original','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('applied.pin_memory','false','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('applied.persistent_workers','false','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "params" VALUES('recipe','command','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('command','python train.py --api-key ''***''','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('seed','0','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('max_steps','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('max_epochs','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('memory_budget','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('precision','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('channels_last','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('trim_padding','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('checkpointing','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('batch_size','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('micro_batch_size','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('compile','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('fused_optimizer','true','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('cudnn_benchmark','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('attention','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('allocator','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('threads','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('accelerator','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('devices','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('num_nodes','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('strategy','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('tensor_parallel','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('loader','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('workers','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('prefetch','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('cache','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('transforms','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('pin_memory','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('persistent_workers','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('applied.precision','fp32','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('applied.channels_last','false','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('applied.trim_padding','false','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('applied.checkpointing','none','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('applied.batch_size','8','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('applied.micro_batch_size','8','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('applied.compile','none','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('applied.fused_optimizer','true','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('applied.cudnn_benchmark','false','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('applied.attention','auto','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('applied.allocator','default','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('applied.threads','2','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('applied.accelerator','cpu','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('applied.devices','1','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('applied.num_nodes','1','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('applied.strategy','ddp','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('applied.tensor_parallel','1','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('applied.loader','torch','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('applied.workers','0','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('applied.prefetch','null','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('applied.cache','none','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('applied.transforms','original','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('applied.pin_memory','false','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('applied.persistent_workers','false','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "params" VALUES('recipe','command','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('command','python train.py --epochs 3000','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('seed','0','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('max_steps','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('max_epochs','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('memory_budget','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('precision','fp32','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('channels_last','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('trim_padding','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('checkpointing','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('batch_size','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('micro_batch_size','1','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('compile','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('fused_optimizer','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('cudnn_benchmark','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('attention','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('allocator','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('threads','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('accelerator','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('devices','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('num_nodes','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('strategy','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('tensor_parallel','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('loader','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('workers','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('prefetch','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('cache','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('transforms','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('pin_memory','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('persistent_workers','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('applied.precision','fp32','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('applied.channels_last','false','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('applied.trim_padding','false','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('applied.checkpointing','none','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('applied.batch_size','8','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('applied.micro_batch_size','1','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('applied.compile','none','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('applied.fused_optimizer','false','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('applied.cudnn_benchmark','false','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('applied.attention','auto','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('applied.allocator','default','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('applied.threads','2','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('applied.accelerator','cpu','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('applied.devices','1','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('applied.num_nodes','1','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('applied.strategy','ddp','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('applied.tensor_parallel','1','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('applied.loader','torch','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('applied.workers','0','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('applied.prefetch','null','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('applied.cache','none','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('applied.transforms','original','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('applied.pin_memory','false','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('applied.persistent_workers','false','110676f164a54a0aa94c5024228e220b');
INSERT INTO "params" VALUES('recipe','command','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('command','python train.py --epochs 3000','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('seed','0','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('max_steps','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('max_epochs','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('memory_budget','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('precision','fp32','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('channels_last','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('trim_padding','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('checkpointing','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('batch_size','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('micro_batch_size','1','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('compile','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('fused_optimizer','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('cudnn_benchmark','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('attention','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('allocator','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('threads','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('accelerator','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('devices','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('num_nodes','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('strategy','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('tensor_parallel','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('loader','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('workers','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('prefetch','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('cache','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('transforms','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('pin_memory','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('persistent_workers','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('applied.precision','fp32','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('applied.channels_last','false','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('applied.trim_padding','false','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('applied.checkpointing','none','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('applied.batch_size','8','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('applied.micro_batch_size','1','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('applied.compile','none','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('applied.fused_optimizer','false','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('applied.cudnn_benchmark','false','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('applied.attention','auto','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('applied.allocator','default','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('applied.threads','2','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('applied.accelerator','cpu','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('applied.devices','1','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('applied.num_nodes','1','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('applied.strategy','ddp','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('applied.tensor_parallel','1','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('applied.loader','torch','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('applied.workers','0','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('applied.prefetch','null','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('applied.cache','none','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('applied.transforms','original','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('applied.pin_memory','false','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('applied.persistent_workers','false','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "params" VALUES('recipe','command','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('command','python train.py --epochs 3000','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('seed','0','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('max_steps','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('max_epochs','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('memory_budget','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('precision','fp32','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('channels_last','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('trim_padding','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('checkpointing','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('batch_size','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('micro_batch_size','8','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('compile','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('fused_optimizer','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('cudnn_benchmark','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('attention','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('allocator','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('threads','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('accelerator','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('devices','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('num_nodes','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('strategy','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('tensor_parallel','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('loader','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('workers','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('prefetch','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('cache','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('transforms','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('pin_memory','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('persistent_workers','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('applied.precision','fp32','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('applied.channels_last','false','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('applied.trim_padding','false','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('applied.checkpointing','none','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('applied.batch_size','8','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('applied.micro_batch_size','8','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('applied.compile','none','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('applied.fused_optimizer','false','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('applied.cudnn_benchmark','false','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('applied.attention','auto','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('applied.allocator','default','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('applied.threads','2','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('applied.accelerator','cpu','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('applied.devices','1','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('applied.num_nodes','1','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('applied.strategy','ddp','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('applied.tensor_parallel','1','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('applied.loader','torch','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('applied.workers','0','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('applied.prefetch','null','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('applied.cache','none','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('applied.transforms','original','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('applied.pin_memory','false','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('applied.persistent_workers','false','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "params" VALUES('recipe','command','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('command','python train.py --epochs 3000','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('seed','0','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('max_steps','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('max_epochs','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('memory_budget','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('precision','fp32','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('channels_last','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('trim_padding','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('checkpointing','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('batch_size','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('micro_batch_size','8','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('compile','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('fused_optimizer','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('cudnn_benchmark','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('attention','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('allocator','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('threads','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('accelerator','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('devices','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('num_nodes','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('strategy','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('tensor_parallel','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('loader','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('workers','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('prefetch','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('cache','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('transforms','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('pin_memory','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('persistent_workers','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('applied.precision','fp32','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('applied.channels_last','false','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('applied.trim_padding','false','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('applied.checkpointing','none','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('applied.batch_size','8','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('applied.micro_batch_size','8','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('applied.compile','none','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('applied.fused_optimizer','false','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('applied.cudnn_benchmark','false','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('applied.attention','auto','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('applied.allocator','default','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('applied.threads','2','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('applied.accelerator','cpu','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('applied.devices','1','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('applied.num_nodes','1','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('applied.strategy','ddp','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('applied.tensor_parallel','1','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('applied.loader','torch','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('applied.workers','0','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('applied.prefetch','null','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('applied.cache','none','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('applied.transforms','original','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('applied.pin_memory','false','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('applied.persistent_workers','false','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "params" VALUES('recipe','command','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('command','python train.py --epochs 3000','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('seed','0','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('max_steps','265','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('max_epochs','null','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('memory_budget','null','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('precision','fp32','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('channels_last','null','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('trim_padding','null','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('checkpointing','null','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('batch_size','null','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('micro_batch_size','1','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('compile','null','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('fused_optimizer','null','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('cudnn_benchmark','null','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('attention','null','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('allocator','null','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('threads','null','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('accelerator','null','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('devices','null','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('num_nodes','null','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('strategy','null','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('tensor_parallel','null','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('loader','null','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('workers','null','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('prefetch','null','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('cache','null','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('transforms','null','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('pin_memory','null','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('persistent_workers','null','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('applied.precision','fp32','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('applied.channels_last','false','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('applied.trim_padding','false','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('applied.checkpointing','none','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('applied.batch_size','8','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('applied.micro_batch_size','1','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('applied.compile','none','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('applied.fused_optimizer','false','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('applied.cudnn_benchmark','false','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('applied.attention','auto','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('applied.allocator','default','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('applied.threads','2','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('applied.accelerator','cpu','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('applied.devices','1','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('applied.num_nodes','1','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('applied.strategy','ddp','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('applied.tensor_parallel','1','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('applied.loader','torch','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('applied.workers','0','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('applied.prefetch','null','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('applied.cache','none','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('applied.transforms','original','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('applied.pin_memory','false','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('applied.persistent_workers','false','f2727442ef294c45957a4949687ca34f');
INSERT INTO "params" VALUES('recipe','command','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('command','python train.py --epochs 3000','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('seed','0','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('max_steps','265','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('max_epochs','null','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('memory_budget','null','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('precision','fp32','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('channels_last','null','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('trim_padding','null','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('checkpointing','null','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('batch_size','null','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('micro_batch_size','8','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('compile','null','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('fused_optimizer','null','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('cudnn_benchmark','null','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('attention','null','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('allocator','null','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('threads','null','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('accelerator','null','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('devices','null','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('num_nodes','null','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('strategy','null','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('tensor_parallel','null','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('loader','null','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('workers','null','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('prefetch','null','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('cache','null','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('transforms','null','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('pin_memory','null','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('persistent_workers','null','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('applied.precision','fp32','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('applied.channels_last','false','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('applied.trim_padding','false','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('applied.checkpointing','none','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('applied.batch_size','8','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('applied.micro_batch_size','8','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('applied.compile','none','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('applied.fused_optimizer','false','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('applied.cudnn_benchmark','false','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('applied.attention','auto','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('applied.allocator','default','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('applied.threads','2','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('applied.accelerator','cpu','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('applied.devices','1','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('applied.num_nodes','1','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('applied.strategy','ddp','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('applied.tensor_parallel','1','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('applied.loader','torch','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('applied.workers','0','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('applied.prefetch','null','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('applied.cache','none','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('applied.transforms','original','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('applied.pin_memory','false','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('applied.persistent_workers','false','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "params" VALUES('recipe','command','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('command','python train.py --epochs 3000','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('seed','0','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('max_steps','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('max_epochs','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('memory_budget','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('precision','fp32','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('channels_last','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('trim_padding','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('checkpointing','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('batch_size','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('micro_batch_size','1','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('compile','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('fused_optimizer','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('cudnn_benchmark','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('attention','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('allocator','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('threads','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('accelerator','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('devices','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('num_nodes','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('strategy','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('tensor_parallel','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('loader','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('workers','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('prefetch','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('cache','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('transforms','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('pin_memory','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('persistent_workers','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('applied.precision','fp32','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('applied.channels_last','false','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('applied.trim_padding','false','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('applied.checkpointing','none','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('applied.batch_size','8','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('applied.micro_batch_size','1','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('applied.compile','none','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('applied.fused_optimizer','false','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('applied.cudnn_benchmark','false','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('applied.attention','auto','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('applied.allocator','default','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('applied.threads','2','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('applied.accelerator','cpu','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('applied.devices','1','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('applied.num_nodes','1','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('applied.strategy','ddp','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('applied.tensor_parallel','1','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('applied.loader','torch','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('applied.workers','0','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('applied.prefetch','null','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('applied.cache','none','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('applied.transforms','original','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('applied.pin_memory','false','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('applied.persistent_workers','false','caa96a994c984b4985049f9856934f2c');
INSERT INTO "params" VALUES('recipe','command','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('command','python train.py --epochs 3000','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('seed','0','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('max_steps','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('max_epochs','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('memory_budget','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('precision','fp32','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('channels_last','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('trim_padding','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('checkpointing','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('batch_size','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('micro_batch_size','8','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('compile','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('fused_optimizer','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('cudnn_benchmark','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('attention','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('allocator','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('threads','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('accelerator','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('devices','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('num_nodes','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('strategy','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('tensor_parallel','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('loader','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('workers','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('prefetch','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('cache','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('transforms','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('pin_memory','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('persistent_workers','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('applied.precision','fp32','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('applied.channels_last','false','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('applied.trim_padding','false','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('applied.checkpointing','none','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('applied.batch_size','8','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('applied.micro_batch_size','8','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('applied.compile','none','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('applied.fused_optimizer','false','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('applied.cudnn_benchmark','false','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('applied.attention','auto','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('applied.allocator','default','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('applied.threads','2','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('applied.accelerator','cpu','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('applied.devices','1','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('applied.num_nodes','1','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('applied.strategy','ddp','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('applied.tensor_parallel','1','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('applied.loader','torch','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('applied.workers','0','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('applied.prefetch','null','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('applied.cache','none','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('applied.transforms','original','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('applied.pin_memory','false','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('applied.persistent_workers','false','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "params" VALUES('recipe','command','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('command','python train.py --epochs 100000','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('seed','0','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('max_steps','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('max_epochs','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('memory_budget','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('precision','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('channels_last','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('trim_padding','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('checkpointing','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('batch_size','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('micro_batch_size','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('compile','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('fused_optimizer','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('cudnn_benchmark','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('attention','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('allocator','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('threads','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('accelerator','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('devices','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('num_nodes','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('strategy','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('tensor_parallel','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('loader','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('workers','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('prefetch','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('cache','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('transforms','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('pin_memory','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "params" VALUES('persistent_workers','null','0a9ada23e4ab4e1a822a8d5eed75e4f0');
CREATE TABLE "registered_model_aliases" (
	alias VARCHAR(256) NOT NULL, 
	version INTEGER NOT NULL, 
	name VARCHAR(256) NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT registered_model_alias_pk PRIMARY KEY (workspace, name, alias), 
	CONSTRAINT fk_registered_model_aliases_registered_models FOREIGN KEY(workspace, name) REFERENCES registered_models (workspace, name) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE "registered_model_tags" (
	"key" VARCHAR(250) NOT NULL, 
	value VARCHAR(5000), 
	name VARCHAR(256) NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT registered_model_tag_pk PRIMARY KEY (workspace, "key", name), 
	CONSTRAINT fk_registered_model_tags_registered_models FOREIGN KEY(workspace, name) REFERENCES registered_models (workspace, name) ON UPDATE CASCADE
);
CREATE TABLE "registered_models" (
	name VARCHAR(256) NOT NULL, 
	creation_time BIGINT, 
	last_updated_time BIGINT, 
	description VARCHAR(5000), 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT registered_model_pk PRIMARY KEY (workspace, name)
);
CREATE TABLE review_queue_items (
	queue_id VARCHAR(36) NOT NULL, 
	item_type VARCHAR(16) NOT NULL, 
	item_id VARCHAR(50) NOT NULL, 
	status VARCHAR(16) NOT NULL, 
	completed_by VARCHAR(250), 
	completed_time_ms BIGINT, 
	creation_time_ms BIGINT NOT NULL, 
	last_update_time_ms BIGINT NOT NULL, 
	CONSTRAINT review_queue_items_pk PRIMARY KEY (queue_id, item_id), 
	CONSTRAINT fk_review_queue_items_queue_id FOREIGN KEY(queue_id) REFERENCES review_queues (queue_id) ON DELETE CASCADE
);
CREATE TABLE review_queue_label_schemas (
	queue_id VARCHAR(36) NOT NULL, 
	schema_id VARCHAR(36) NOT NULL, 
	CONSTRAINT review_queue_label_schemas_pk PRIMARY KEY (queue_id, schema_id), 
	CONSTRAINT fk_review_queue_label_schemas_queue_id FOREIGN KEY(queue_id) REFERENCES review_queues (queue_id) ON DELETE CASCADE
);
CREATE TABLE review_queue_users (
	queue_id VARCHAR(36) NOT NULL, 
	user_id VARCHAR(250) NOT NULL, 
	CONSTRAINT review_queue_users_pk PRIMARY KEY (queue_id, user_id), 
	CONSTRAINT fk_review_queue_users_queue_id FOREIGN KEY(queue_id) REFERENCES review_queues (queue_id) ON DELETE CASCADE
);
CREATE TABLE review_queues (
	queue_id VARCHAR(36) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	name VARCHAR(250) NOT NULL, 
	queue_type VARCHAR(16) NOT NULL, 
	created_by VARCHAR(255), 
	creation_time_ms BIGINT NOT NULL, 
	last_update_time_ms BIGINT NOT NULL, 
	name_key VARCHAR(250) NOT NULL, 
	CONSTRAINT review_queues_pk PRIMARY KEY (queue_id), 
	CONSTRAINT fk_review_queues_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id) ON DELETE CASCADE, 
	CONSTRAINT uq_review_queues_experiment_name_key UNIQUE (experiment_id, name_key)
);
CREATE TABLE "runs" (
	run_uuid VARCHAR(32) NOT NULL, 
	name VARCHAR(250), 
	source_type VARCHAR(20), 
	source_name VARCHAR(500), 
	entry_point_name VARCHAR(50), 
	user_id VARCHAR(256), 
	status VARCHAR(9), 
	start_time BIGINT, 
	end_time BIGINT, 
	source_version VARCHAR(50), 
	lifecycle_stage VARCHAR(20), 
	artifact_uri VARCHAR(200), 
	experiment_id INTEGER, deleted_time BIGINT, 
	CONSTRAINT run_pk PRIMARY KEY (run_uuid), 
	CONSTRAINT source_type CHECK (source_type IN ('NOTEBOOK', 'JOB', 'LOCAL', 'UNKNOWN', 'PROJECT')), 
	CONSTRAINT runs_lifecycle_stage CHECK (lifecycle_stage IN ('active', 'deleted')), 
	FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id), 
	CHECK (status IN ('SCHEDULED', 'FAILED', 'FINISHED', 'RUNNING', 'KILLED'))
);
INSERT INTO "runs" VALUES('f622b55818254740971476ac9f121bc7','micro_batch_size=null seed=0','UNKNOWN','','','unknown','FINISHED',1798747266743,1798747270550,'','active','file:///project/mlartifacts/f622b55818254740971476ac9f121bc7/artifacts',1,NULL);
INSERT INTO "runs" VALUES('ce81033818694df1aae4ccb751d85106','micro_batch_size=null seed=1','UNKNOWN','','','unknown','FINISHED',1798747270753,1798747271731,'','active','file:///project/mlartifacts/ce81033818694df1aae4ccb751d85106/artifacts',1,NULL);
INSERT INTO "runs" VALUES('b0356a6f235449a39063d4a63aea9b91','micro_batch_size=4 seed=0','UNKNOWN','','','unknown','FINISHED',1798747271933,1798747273091,'','active','file:///project/mlartifacts/b0356a6f235449a39063d4a63aea9b91/artifacts',1,NULL);
INSERT INTO "runs" VALUES('5e96b72e77ad47f48e3cb4ec7cafcb0e','micro_batch_size=4 seed=1','UNKNOWN','','','unknown','FINISHED',1798747273283,1798747274203,'','active','file:///project/mlartifacts/5e96b72e77ad47f48e3cb4ec7cafcb0e/artifacts',1,NULL);
INSERT INTO "runs" VALUES('217728ba296d4178b146ef42207dbe0d','fused_optimizer=null','UNKNOWN','','','unknown','FINISHED',1798747281820,1798747290542,'','active','file:///project/mlartifacts/217728ba296d4178b146ef42207dbe0d/artifacts',2,NULL);
INSERT INTO "runs" VALUES('7f13dd168d4b4c81a3e62983d5f0567c','fused_optimizer=true','UNKNOWN','','','unknown','FINISHED',1798747290631,1798747291519,'','active','file:///project/mlartifacts/7f13dd168d4b4c81a3e62983d5f0567c/artifacts',2,NULL);
INSERT INTO "runs" VALUES('110676f164a54a0aa94c5024228e220b','diagnosis','UNKNOWN','','','unknown','FINISHED',1798747314613,1798747316624,'','active','file:///project/mlartifacts/110676f164a54a0aa94c5024228e220b/artifacts',2,NULL);
INSERT INTO "runs" VALUES('9181d111cb804a6f9f6beb9b0701b107','baseline','UNKNOWN','','','unknown','FINISHED',1798747300785,1798747316797,'','active','file:///project/mlartifacts/9181d111cb804a6f9f6beb9b0701b107/artifacts',2,NULL);
INSERT INTO "runs" VALUES('e746daf1c5a14b2786b1cfb84f6c6eae','micro_batch_size=8','UNKNOWN','','','unknown','FINISHED',1798747316819,1798747319986,'','active','file:///project/mlartifacts/e746daf1c5a14b2786b1cfb84f6c6eae/artifacts',2,NULL);
INSERT INTO "runs" VALUES('8612b4fcdb1548f192adaa3e95724fed','check: micro_batch_size=8','UNKNOWN','','','unknown','FINISHED',1798747320026,1798747320365,'','active','file:///project/mlartifacts/8612b4fcdb1548f192adaa3e95724fed/artifacts',2,NULL);
INSERT INTO "runs" VALUES('f2727442ef294c45957a4949687ca34f','quality: baseline seed=0','UNKNOWN','','','unknown','FINISHED',1798747320409,1798747323289,'','active','file:///project/mlartifacts/f2727442ef294c45957a4949687ca34f/artifacts',2,NULL);
INSERT INTO "runs" VALUES('f906372f2b80422cadb7ffe082fc9e94','quality: micro_batch_size=8 seed=0','UNKNOWN','','','unknown','FINISHED',1798747323378,1798747324848,'','active','file:///project/mlartifacts/f906372f2b80422cadb7ffe082fc9e94/artifacts',2,NULL);
INSERT INTO "runs" VALUES('caa96a994c984b4985049f9856934f2c','bench: baseline','UNKNOWN','','','unknown','FINISHED',1798747332515,1798747353772,'','active','file:///project/mlartifacts/caa96a994c984b4985049f9856934f2c/artifacts',2,NULL);
INSERT INTO "runs" VALUES('397b758c287840dfb04bc8eb346d3b03','bench: micro_batch_size=8','UNKNOWN','','','unknown','FINISHED',1798747332518,1798747353843,'','active','file:///project/mlartifacts/397b758c287840dfb04bc8eb346d3b03/artifacts',2,NULL);
INSERT INTO "runs" VALUES('0a9ada23e4ab4e1a822a8d5eed75e4f0','train.py baseline','UNKNOWN','','','unknown','RUNNING',1798747365056,NULL,'','active','file:///project/mlartifacts/0a9ada23e4ab4e1a822a8d5eed75e4f0/artifacts',3,NULL);
CREATE TABLE scheduler_leases (
	lease_key VARCHAR(255) NOT NULL, 
	acquired_at BIGINT NOT NULL, 
	ttl_seconds INTEGER NOT NULL, 
	CONSTRAINT scheduler_leases_pk PRIMARY KEY (lease_key)
);
CREATE TABLE scorer_tags (
	scorer_id VARCHAR(36) NOT NULL, 
	"key" VARCHAR(250) NOT NULL, 
	value TEXT NOT NULL, 
	CONSTRAINT scorer_tag_pk PRIMARY KEY (scorer_id, "key"), 
	CONSTRAINT fk_scorer_tags_scorer_id FOREIGN KEY(scorer_id) REFERENCES scorers (scorer_id) ON DELETE CASCADE
);
CREATE TABLE scorer_versions (
	scorer_id VARCHAR(36) NOT NULL, 
	scorer_version INTEGER NOT NULL, 
	serialized_scorer TEXT NOT NULL, 
	creation_time BIGINT, 
	CONSTRAINT scorer_version_pk PRIMARY KEY (scorer_id, scorer_version), 
	CONSTRAINT fk_scorer_versions_scorer_id FOREIGN KEY(scorer_id) REFERENCES scorers (scorer_id) ON DELETE CASCADE
);
CREATE TABLE scorers (
	experiment_id INTEGER NOT NULL, 
	scorer_name VARCHAR(256) NOT NULL, 
	scorer_id VARCHAR(36) NOT NULL, 
	CONSTRAINT scorer_pk PRIMARY KEY (scorer_id), 
	CONSTRAINT fk_scorers_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id) ON DELETE CASCADE
);
CREATE TABLE "secrets" (
	secret_id VARCHAR(36) NOT NULL, 
	secret_name VARCHAR(255) NOT NULL, 
	encrypted_value BLOB NOT NULL, 
	wrapped_dek BLOB NOT NULL, 
	kek_version INTEGER NOT NULL, 
	masked_value VARCHAR(500) NOT NULL, 
	provider VARCHAR(64), 
	auth_config TEXT, 
	description TEXT, 
	created_by VARCHAR(255), 
	created_at BIGINT NOT NULL, 
	last_updated_by VARCHAR(255), 
	last_updated_at BIGINT NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT secrets_pk PRIMARY KEY (secret_id), 
	CONSTRAINT uq_secrets_workspace_secret_name UNIQUE (workspace, secret_name)
);
CREATE TABLE skill_aliases (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	organization VARCHAR(64) DEFAULT '' NOT NULL, 
	name VARCHAR(128) NOT NULL, 
	alias VARCHAR(256) NOT NULL, 
	version INTEGER NOT NULL, 
	CONSTRAINT skill_aliases_pk PRIMARY KEY (workspace, organization, name, alias), 
	CONSTRAINT skill_aliases_skill_fkey FOREIGN KEY(workspace, organization, name) REFERENCES skills (workspace, organization, name) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE skill_tags (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	organization VARCHAR(64) DEFAULT '' NOT NULL, 
	name VARCHAR(128) NOT NULL, 
	"key" VARCHAR(250) NOT NULL, 
	value TEXT, 
	CONSTRAINT skill_tags_pk PRIMARY KEY (workspace, organization, name, "key"), 
	CONSTRAINT skill_tags_skill_fkey FOREIGN KEY(workspace, organization, name) REFERENCES skills (workspace, organization, name) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE skill_version_tags (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	organization VARCHAR(64) DEFAULT '' NOT NULL, 
	name VARCHAR(128) NOT NULL, 
	version INTEGER NOT NULL, 
	"key" VARCHAR(250) NOT NULL, 
	value TEXT, 
	CONSTRAINT skill_version_tags_pk PRIMARY KEY (workspace, organization, name, version, "key"), 
	CONSTRAINT skill_version_tags_version_fkey FOREIGN KEY(workspace, organization, name, version) REFERENCES skill_versions (workspace, organization, name, version) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE skill_versions (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	organization VARCHAR(64) DEFAULT '' NOT NULL, 
	name VARCHAR(128) NOT NULL, 
	version INTEGER NOT NULL, 
	source_type VARCHAR(20), 
	source VARCHAR(2048), 
	ref VARCHAR(2048), 
	subpath VARCHAR(2048), 
	digest VARCHAR(64), 
	status VARCHAR(20) DEFAULT 'active' NOT NULL, 
	created_by VARCHAR(256), 
	last_updated_by VARCHAR(256), 
	created_at BIGINT NOT NULL, 
	last_updated_at BIGINT NOT NULL, 
	CONSTRAINT skill_versions_pk PRIMARY KEY (workspace, organization, name, version), 
	CONSTRAINT skill_versions_skill_fkey FOREIGN KEY(workspace, organization, name) REFERENCES skills (workspace, organization, name) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE skills (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	organization VARCHAR(64) DEFAULT '' NOT NULL, 
	name VARCHAR(128) NOT NULL, 
	description TEXT, 
	icons JSON, 
	search_text TEXT, 
	created_by VARCHAR(256), 
	last_updated_by VARCHAR(256), 
	created_at BIGINT NOT NULL, 
	last_updated_at BIGINT NOT NULL, 
	CONSTRAINT skills_pk PRIMARY KEY (workspace, organization, name)
);
CREATE TABLE span_metrics (
	trace_id VARCHAR(50) NOT NULL, 
	span_id VARCHAR(50) NOT NULL, 
	"key" VARCHAR(250) NOT NULL, 
	value FLOAT, 
	CONSTRAINT span_metrics_pk PRIMARY KEY (trace_id, span_id, "key"), 
	CONSTRAINT fk_span_metrics_span FOREIGN KEY(trace_id, span_id) REFERENCES spans (trace_id, span_id) ON DELETE CASCADE
);
CREATE TABLE "spans" (
	trace_id VARCHAR(50) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	span_id VARCHAR(50) NOT NULL, 
	parent_span_id VARCHAR(50), 
	name TEXT, 
	type VARCHAR(500), 
	status VARCHAR(50) NOT NULL, 
	start_time_unix_nano BIGINT NOT NULL, 
	end_time_unix_nano BIGINT, 
	duration_ns BIGINT GENERATED ALWAYS AS (end_time_unix_nano - start_time_unix_nano) STORED, 
	content TEXT NOT NULL, 
	input_cost FLOAT, 
	output_cost FLOAT, 
	total_cost FLOAT, 
	model_name VARCHAR(500), 
	model_provider VARCHAR(500), 
	CONSTRAINT spans_pk PRIMARY KEY (trace_id, span_id), 
	CONSTRAINT fk_spans_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id), 
	CONSTRAINT fk_spans_trace_id FOREIGN KEY(trace_id) REFERENCES trace_info (request_id) ON DELETE CASCADE
);
CREATE TABLE sql_assessment_daily_rollups (
	id INTEGER NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	rollup_day DATE NOT NULL, 
	metric_name VARCHAR(250) NOT NULL, 
	grouping_set VARCHAR(50) NOT NULL, 
	sample_count BIGINT NOT NULL, 
	sum_value FLOAT, 
	min_value FLOAT, 
	max_value FLOAT, 
	CONSTRAINT sql_assessment_daily_rollups_pk PRIMARY KEY (id)
);
CREATE TABLE sql_span_cost_daily_rollups (
	id INTEGER NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	rollup_day DATE NOT NULL, 
	metric_name VARCHAR(250) NOT NULL, 
	grouping_set VARCHAR(50) NOT NULL, 
	model_name VARCHAR(500), 
	model_provider VARCHAR(500), 
	sample_count BIGINT NOT NULL, 
	sum_value FLOAT, 
	min_value FLOAT, 
	max_value FLOAT, 
	CONSTRAINT sql_span_cost_daily_rollups_pk PRIMARY KEY (id)
);
CREATE TABLE sql_trace_metric_daily_rollups (
	id INTEGER NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	rollup_day DATE NOT NULL, 
	metric_name VARCHAR(250) NOT NULL, 
	grouping_set VARCHAR(50) NOT NULL, 
	trace_status VARCHAR(50), 
	sample_count BIGINT NOT NULL, 
	sum_value FLOAT, 
	min_value FLOAT, 
	max_value FLOAT, 
	p50_value FLOAT, 
	p90_value FLOAT, 
	p99_value FLOAT, 
	CONSTRAINT sql_trace_metric_daily_rollups_pk PRIMARY KEY (id)
);
CREATE TABLE sql_trace_rollup_rebuild_queue (
	experiment_id INTEGER NOT NULL, 
	rollup_day DATE NOT NULL, 
	rollup_family VARCHAR(50) NOT NULL, 
	CONSTRAINT sql_trace_rollup_rebuild_queue_pk PRIMARY KEY (experiment_id, rollup_day, rollup_family)
);
CREATE TABLE "tags" (
	"key" VARCHAR(250) NOT NULL, 
	value VARCHAR(8000), 
	run_uuid VARCHAR(32) NOT NULL, 
	CONSTRAINT tag_pk PRIMARY KEY ("key", run_uuid), 
	FOREIGN KEY(run_uuid) REFERENCES runs (run_uuid)
);
INSERT INTO "tags" VALUES('trainperf.task','train','f622b55818254740971476ac9f121bc7');
INSERT INTO "tags" VALUES('hardware','2 x AMD EPYC with bf16','f622b55818254740971476ac9f121bc7');
INSERT INTO "tags" VALUES('version.python','3.11.7','f622b55818254740971476ac9f121bc7');
INSERT INTO "tags" VALUES('version.trainperf','0.1.0','f622b55818254740971476ac9f121bc7');
INSERT INTO "tags" VALUES('version.torch','2.14.1','f622b55818254740971476ac9f121bc7');
INSERT INTO "tags" VALUES('version.torchvision','0.29.1','f622b55818254740971476ac9f121bc7');
INSERT INTO "tags" VALUES('version.lightning','2.6.6','f622b55818254740971476ac9f121bc7');
INSERT INTO "tags" VALUES('version.dali','2.4.0','f622b55818254740971476ac9f121bc7');
INSERT INTO "tags" VALUES('trainperf.format','1','f622b55818254740971476ac9f121bc7');
INSERT INTO "tags" VALUES('status','ok','f622b55818254740971476ac9f121bc7');
INSERT INTO "tags" VALUES('trainperf.trial','20261231-200106-e4286bb8','f622b55818254740971476ac9f121bc7');
INSERT INTO "tags" VALUES('trainperf.folder','/project/trainperf-runs/20261231-200106-e4286bb8','f622b55818254740971476ac9f121bc7');
INSERT INTO "tags" VALUES('trainperf.host','host','f622b55818254740971476ac9f121bc7');
INSERT INTO "tags" VALUES('trainperf.label_digest','3b16dee64d8cee09','f622b55818254740971476ac9f121bc7');
INSERT INTO "tags" VALUES('mlflow.runName','micro_batch_size=null seed=0','f622b55818254740971476ac9f121bc7');
INSERT INTO "tags" VALUES('notes','Steps timed after the warm-up: 9. Train for longer before trusting the speed.','f622b55818254740971476ac9f121bc7');
INSERT INTO "tags" VALUES('no_effect','cudnn_benchmark: cuDNN runs on CUDA devices only','f622b55818254740971476ac9f121bc7');
INSERT INTO "tags" VALUES('equivalence','same','f622b55818254740971476ac9f121bc7');
INSERT INTO "tags" VALUES('trainperf.equivalence','{"verdict": "same", "reason": null, "at_fault": [], "cause": null, "left_out": {}, "gradient_error": 0.0, "weight_error": 0.0, "seconds": 0.04}','f622b55818254740971476ac9f121bc7');
INSERT INTO "tags" VALUES('trainperf.summary','{"metric": "val/accuracy", "goal": "max", "curve": [[48.0, 0.04999093, 0.7708333], [96.0, 0.05837434, 0.9375]], "logs_percent": false, "no_effect": {"cudnn_benchmark": "cuDNN runs on CUDA devices only"}, "given": ["cudnn_benchmark", "accelerator"], "seed_digest": "8584a731ba3dda90"}','f622b55818254740971476ac9f121bc7');
INSERT INTO "tags" VALUES('trainperf.notes','[["uncertain", "Steps timed after the warm-up: 9. Train for longer before trusting the speed."]]','f622b55818254740971476ac9f121bc7');
INSERT INTO "tags" VALUES('trainperf.inputs','{"code": {"project.py": "6fc8a4b86c61"}, "data": {}}','f622b55818254740971476ac9f121bc7');
INSERT INTO "tags" VALUES('trainperf.task','train','ce81033818694df1aae4ccb751d85106');
INSERT INTO "tags" VALUES('hardware','2 x AMD EPYC with bf16','ce81033818694df1aae4ccb751d85106');
INSERT INTO "tags" VALUES('version.python','3.11.7','ce81033818694df1aae4ccb751d85106');
INSERT INTO "tags" VALUES('version.trainperf','0.1.0','ce81033818694df1aae4ccb751d85106');
INSERT INTO "tags" VALUES('version.torch','2.14.1','ce81033818694df1aae4ccb751d85106');
INSERT INTO "tags" VALUES('version.torchvision','0.29.1','ce81033818694df1aae4ccb751d85106');
INSERT INTO "tags" VALUES('version.lightning','2.6.6','ce81033818694df1aae4ccb751d85106');
INSERT INTO "tags" VALUES('version.dali','2.4.0','ce81033818694df1aae4ccb751d85106');
INSERT INTO "tags" VALUES('trainperf.format','1','ce81033818694df1aae4ccb751d85106');
INSERT INTO "tags" VALUES('status','ok','ce81033818694df1aae4ccb751d85106');
INSERT INTO "tags" VALUES('trainperf.trial','20261231-200110-4b549eee','ce81033818694df1aae4ccb751d85106');
INSERT INTO "tags" VALUES('trainperf.folder','/project/trainperf-runs/20261231-200110-4b549eee','ce81033818694df1aae4ccb751d85106');
INSERT INTO "tags" VALUES('trainperf.host','host','ce81033818694df1aae4ccb751d85106');
INSERT INTO "tags" VALUES('trainperf.label_digest','fb3b9443d2ccb64e','ce81033818694df1aae4ccb751d85106');
INSERT INTO "tags" VALUES('mlflow.runName','micro_batch_size=null seed=1','ce81033818694df1aae4ccb751d85106');
INSERT INTO "tags" VALUES('notes','Steps timed after the warm-up: 9. Train for longer before trusting the speed.','ce81033818694df1aae4ccb751d85106');
INSERT INTO "tags" VALUES('no_effect','cudnn_benchmark: cuDNN runs on CUDA devices only','ce81033818694df1aae4ccb751d85106');
INSERT INTO "tags" VALUES('equivalence','same','ce81033818694df1aae4ccb751d85106');
INSERT INTO "tags" VALUES('trainperf.equivalence','{"verdict": "same", "reason": null, "at_fault": [], "cause": null, "left_out": {}, "gradient_error": 0.0, "weight_error": 0.0, "seconds": 0.03}','ce81033818694df1aae4ccb751d85106');
INSERT INTO "tags" VALUES('trainperf.summary','{"metric": "val/accuracy", "goal": "max", "curve": [[48.0, 0.08968636, 0.8125], [96.0, 0.100393, 0.9583333]], "logs_percent": false, "no_effect": {"cudnn_benchmark": "cuDNN runs on CUDA devices only"}, "given": ["cudnn_benchmark", "accelerator"], "seed_digest": "76289a8bba5335ff"}','ce81033818694df1aae4ccb751d85106');
INSERT INTO "tags" VALUES('trainperf.notes','[["uncertain", "Steps timed after the warm-up: 9. Train for longer before trusting the speed."]]','ce81033818694df1aae4ccb751d85106');
INSERT INTO "tags" VALUES('trainperf.inputs','{"code": {"project.py": "6fc8a4b86c61"}, "data": {}}','ce81033818694df1aae4ccb751d85106');
INSERT INTO "tags" VALUES('trainperf.task','train','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "tags" VALUES('hardware','2 x AMD EPYC with bf16','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "tags" VALUES('version.python','3.11.7','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "tags" VALUES('version.trainperf','0.1.0','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "tags" VALUES('version.torch','2.14.1','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "tags" VALUES('version.torchvision','0.29.1','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "tags" VALUES('version.lightning','2.6.6','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "tags" VALUES('version.dali','2.4.0','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "tags" VALUES('trainperf.format','1','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "tags" VALUES('status','ok','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "tags" VALUES('trainperf.trial','20261231-200111-9c66b82f','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "tags" VALUES('trainperf.folder','/project/trainperf-runs/20261231-200111-9c66b82f','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "tags" VALUES('trainperf.host','host','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "tags" VALUES('trainperf.label_digest','a58776e3bbcee346','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "tags" VALUES('mlflow.runName','micro_batch_size=4 seed=0','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "tags" VALUES('notes','Steps timed after the warm-up: 9. Train for longer before trusting the speed.','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "tags" VALUES('no_effect','cudnn_benchmark: cuDNN runs on CUDA devices only','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "tags" VALUES('equivalence','same','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "tags" VALUES('trainperf.equivalence','{"verdict": "same", "reason": null, "at_fault": [], "cause": null, "left_out": {}, "gradient_error": 7.619638944386935e-08, "weight_error": 1.1595995096723384e-07, "seconds": 0.2}','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "tags" VALUES('trainperf.summary','{"metric": "val/accuracy", "goal": "max", "curve": [[48.0, 0.1274455, 0.7708333], [96.0, 0.1513701, 0.9375]], "logs_percent": false, "no_effect": {"cudnn_benchmark": "cuDNN runs on CUDA devices only"}, "given": ["micro_batch_size", "cudnn_benchmark", "accelerator"], "seed_digest": "8584a731ba3dda90"}','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "tags" VALUES('trainperf.notes','[["uncertain", "Steps timed after the warm-up: 9. Train for longer before trusting the speed."]]','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "tags" VALUES('trainperf.inputs','{"code": {"project.py": "6fc8a4b86c61"}, "data": {}}','b0356a6f235449a39063d4a63aea9b91');
INSERT INTO "tags" VALUES('trainperf.task','train','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "tags" VALUES('hardware','2 x AMD EPYC with bf16','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "tags" VALUES('version.python','3.11.7','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "tags" VALUES('version.trainperf','0.1.0','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "tags" VALUES('version.torch','2.14.1','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "tags" VALUES('version.torchvision','0.29.1','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "tags" VALUES('version.lightning','2.6.6','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "tags" VALUES('version.dali','2.4.0','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "tags" VALUES('trainperf.format','1','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "tags" VALUES('status','ok','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "tags" VALUES('trainperf.trial','20261231-200113-ba5494c2','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "tags" VALUES('trainperf.folder','/project/trainperf-runs/20261231-200113-ba5494c2','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "tags" VALUES('trainperf.host','host','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "tags" VALUES('trainperf.label_digest','791d53fb7f2746ae','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "tags" VALUES('mlflow.runName','micro_batch_size=4 seed=1','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "tags" VALUES('notes','Steps timed after the warm-up: 9. Train for longer before trusting the speed.','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "tags" VALUES('no_effect','cudnn_benchmark: cuDNN runs on CUDA devices only','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "tags" VALUES('equivalence','same','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "tags" VALUES('trainperf.equivalence','{"verdict": "same", "reason": null, "at_fault": [], "cause": null, "left_out": {}, "gradient_error": 3.868446866432286e-08, "weight_error": 9.64053625662122e-08, "seconds": 0.13}','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "tags" VALUES('trainperf.summary','{"metric": "val/accuracy", "goal": "max", "curve": [[48.0, 0.07947607, 0.8125], [96.0, 0.1110925, 0.9583333]], "logs_percent": false, "no_effect": {"cudnn_benchmark": "cuDNN runs on CUDA devices only"}, "given": ["micro_batch_size", "cudnn_benchmark", "accelerator"], "seed_digest": "76289a8bba5335ff"}','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "tags" VALUES('trainperf.notes','[["uncertain", "Steps timed after the warm-up: 9. Train for longer before trusting the speed."]]','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "tags" VALUES('trainperf.inputs','{"code": {"project.py": "6fc8a4b86c61"}, "data": {}}','5e96b72e77ad47f48e3cb4ec7cafcb0e');
INSERT INTO "tags" VALUES('trainperf.task','train','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "tags" VALUES('hardware','2 x AMD EPYC with bf16','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "tags" VALUES('version.python','3.11.7','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "tags" VALUES('version.trainperf','0.1.0','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "tags" VALUES('version.torch','2.14.1','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "tags" VALUES('version.torchvision','0.29.1','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "tags" VALUES('version.lightning','2.6.6','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "tags" VALUES('version.dali','2.4.0','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "tags" VALUES('trainperf.format','1','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "tags" VALUES('status','ok','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "tags" VALUES('trainperf.trial','20261231-200121-c9c0bba7','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "tags" VALUES('trainperf.folder','/project/trainperf-runs/20261231-200121-c9c0bba7','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "tags" VALUES('trainperf.host','host','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "tags" VALUES('trainperf.label_digest','732680d4add9b922','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "tags" VALUES('mlflow.runName','fused_optimizer=null','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "tags" VALUES('notes','Steps timed after the warm-up: 9. Train for longer before trusting the speed.','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "tags" VALUES('equivalence','same','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "tags" VALUES('trainperf.equivalence','{"verdict": "same", "reason": null, "at_fault": [], "cause": null, "left_out": {}, "gradient_error": 0.0, "weight_error": 0.0, "seconds": 0.03}','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "tags" VALUES('trainperf.summary','{"metric": "val/accuracy", "goal": "max", "curve": [[48.0, 0.1072852, 0.7708333], [96.0, 0.1237423, 0.9375]], "logs_percent": false, "no_effect": {}, "given": [], "seed_digest": "8584a731ba3dda90"}','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "tags" VALUES('trainperf.notes','[["uncertain", "Steps timed after the warm-up: 9. Train for longer before trusting the speed."]]','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "tags" VALUES('trainperf.inputs','{"code": {"train.py": "34e850e545ec", "project.py": "6fc8a4b86c61"}, "data": {}, "hidden": {"config": "ef79"}}','217728ba296d4178b146ef42207dbe0d');
INSERT INTO "tags" VALUES('trainperf.task','train','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "tags" VALUES('hardware','2 x AMD EPYC with bf16','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "tags" VALUES('version.python','3.11.7','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "tags" VALUES('version.trainperf','0.1.0','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "tags" VALUES('version.torch','2.14.1','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "tags" VALUES('version.torchvision','0.29.1','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "tags" VALUES('version.lightning','2.6.6','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "tags" VALUES('version.dali','2.4.0','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "tags" VALUES('trainperf.format','1','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "tags" VALUES('status','ok','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "tags" VALUES('trainperf.trial','20261231-200130-cda2f179','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "tags" VALUES('trainperf.folder','/project/trainperf-runs/20261231-200130-cda2f179','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "tags" VALUES('trainperf.host','host','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "tags" VALUES('trainperf.label_digest','1e18271d54c7d641','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "tags" VALUES('mlflow.runName','fused_optimizer=true','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "tags" VALUES('notes','Steps timed after the warm-up: 9. Train for longer before trusting the speed.','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "tags" VALUES('equivalence','same','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "tags" VALUES('trainperf.equivalence','{"verdict": "same", "reason": null, "at_fault": [], "cause": null, "left_out": {}, "gradient_error": 0.0, "weight_error": 7.558768703210795e-08, "seconds": 0.12}','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "tags" VALUES('trainperf.summary','{"metric": "val/accuracy", "goal": "max", "curve": [[48.0, 0.08823417, 0.7708333], [96.0, 0.09996135, 0.9375]], "logs_percent": false, "no_effect": {}, "given": ["fused_optimizer"], "seed_digest": "8584a731ba3dda90"}','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "tags" VALUES('trainperf.notes','[["uncertain", "Steps timed after the warm-up: 9. Train for longer before trusting the speed."]]','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "tags" VALUES('trainperf.inputs','{"code": {"train.py": "34e850e545ec", "project.py": "6fc8a4b86c61"}, "data": {}, "hidden": {"config": "ef79"}}','7f13dd168d4b4c81a3e62983d5f0567c');
INSERT INTO "tags" VALUES('trainperf.task','diagnose','110676f164a54a0aa94c5024228e220b');
INSERT INTO "tags" VALUES('hardware','2 x AMD EPYC with bf16','110676f164a54a0aa94c5024228e220b');
INSERT INTO "tags" VALUES('version.python','3.11.7','110676f164a54a0aa94c5024228e220b');
INSERT INTO "tags" VALUES('version.trainperf','0.1.0','110676f164a54a0aa94c5024228e220b');
INSERT INTO "tags" VALUES('version.torch','2.14.1','110676f164a54a0aa94c5024228e220b');
INSERT INTO "tags" VALUES('version.torchvision','0.29.1','110676f164a54a0aa94c5024228e220b');
INSERT INTO "tags" VALUES('version.lightning','2.6.6','110676f164a54a0aa94c5024228e220b');
INSERT INTO "tags" VALUES('version.dali','2.4.0','110676f164a54a0aa94c5024228e220b');
INSERT INTO "tags" VALUES('trainperf.format','1','110676f164a54a0aa94c5024228e220b');
INSERT INTO "tags" VALUES('status','ok','110676f164a54a0aa94c5024228e220b');
INSERT INTO "tags" VALUES('trainperf.trial','20261231-200154-aa15e3fa','110676f164a54a0aa94c5024228e220b');
INSERT INTO "tags" VALUES('trainperf.folder','/project/trainperf-runs/20261231-200154-aa15e3fa','110676f164a54a0aa94c5024228e220b');
INSERT INTO "tags" VALUES('trainperf.host','host','110676f164a54a0aa94c5024228e220b');
INSERT INTO "tags" VALUES('trainperf.label_digest','5d5ab99e8c359037','110676f164a54a0aa94c5024228e220b');
INSERT INTO "tags" VALUES('mlflow.runName','diagnosis','110676f164a54a0aa94c5024228e220b');
INSERT INTO "tags" VALUES('trainperf.summary','{"metric": null, "goal": null, "curve": [], "logs_percent": false, "no_effect": {}, "given": ["precision", "micro_batch_size"], "seed_digest": "8584a731ba3dda90"}','110676f164a54a0aa94c5024228e220b');
INSERT INTO "tags" VALUES('trainperf.notes','[]','110676f164a54a0aa94c5024228e220b');
INSERT INTO "tags" VALUES('trainperf.inputs','{"code": {"train.py": "34e850e545ec", "project.py": "6fc8a4b86c61"}, "data": {}}','110676f164a54a0aa94c5024228e220b');
INSERT INTO "tags" VALUES('trainperf.task','tune','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "tags" VALUES('hardware','2 x AMD EPYC with bf16','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "tags" VALUES('version.python','3.11.7','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "tags" VALUES('version.trainperf','0.1.0','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "tags" VALUES('version.torch','2.14.1','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "tags" VALUES('version.torchvision','0.29.1','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "tags" VALUES('version.lightning','2.6.6','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "tags" VALUES('version.dali','2.4.0','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "tags" VALUES('trainperf.format','1','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "tags" VALUES('status','ok','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "tags" VALUES('trainperf.trial','20261231-200140-5ee05f94','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "tags" VALUES('trainperf.folder','/project/trainperf-runs/20261231-200140-5ee05f94','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "tags" VALUES('trainperf.host','host','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "tags" VALUES('trainperf.label_digest','df1912786a100838','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "tags" VALUES('mlflow.runName','baseline','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "tags" VALUES('trainperf.summary','{"metric": "val/accuracy", "goal": "max", "curve": [[24.0, 0.08412282, 0.5625]], "logs_percent": false, "no_effect": {}, "given": ["precision", "micro_batch_size"], "seed_digest": "8584a731ba3dda90"}','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "tags" VALUES('trainperf.notes','[]','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "tags" VALUES('trainperf.inputs','{"code": {"train.py": "34e850e545ec", "project.py": "6fc8a4b86c61"}, "data": {}}','9181d111cb804a6f9f6beb9b0701b107');
INSERT INTO "tags" VALUES('trainperf.task','tune','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "tags" VALUES('hardware','2 x AMD EPYC with bf16','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "tags" VALUES('version.python','3.11.7','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "tags" VALUES('version.trainperf','0.1.0','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "tags" VALUES('version.torch','2.14.1','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "tags" VALUES('version.torchvision','0.29.1','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "tags" VALUES('version.lightning','2.6.6','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "tags" VALUES('version.dali','2.4.0','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "tags" VALUES('trainperf.format','1','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "tags" VALUES('status','ok','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "tags" VALUES('trainperf.trial','20261231-200156-793a3f0f','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "tags" VALUES('trainperf.folder','/project/trainperf-runs/20261231-200156-793a3f0f','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "tags" VALUES('trainperf.host','host','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "tags" VALUES('trainperf.label_digest','f847ba4f0f19c34b','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "tags" VALUES('mlflow.runName','micro_batch_size=8','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "tags" VALUES('no_effect','micro_batch_size: it is the whole batch of a device','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "tags" VALUES('trainperf.summary','{"metric": "val/accuracy", "goal": "max", "curve": [[24.0, 0.1120075, 0.5625]], "logs_percent": false, "no_effect": {"micro_batch_size": "it is the whole batch of a device"}, "given": ["precision", "micro_batch_size"], "seed_digest": "8584a731ba3dda90"}','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "tags" VALUES('trainperf.notes','[]','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "tags" VALUES('trainperf.inputs','{"code": {"train.py": "34e850e545ec", "project.py": "6fc8a4b86c61"}, "data": {}}','e746daf1c5a14b2786b1cfb84f6c6eae');
INSERT INTO "tags" VALUES('trainperf.task','check','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "tags" VALUES('hardware','2 x AMD EPYC with bf16','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "tags" VALUES('version.python','3.11.7','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "tags" VALUES('version.trainperf','0.1.0','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "tags" VALUES('version.torch','2.14.1','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "tags" VALUES('version.torchvision','0.29.1','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "tags" VALUES('version.lightning','2.6.6','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "tags" VALUES('version.dali','2.4.0','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "tags" VALUES('trainperf.format','1','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "tags" VALUES('status','ok','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "tags" VALUES('trainperf.trial','20261231-200200-6d5201a2','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "tags" VALUES('trainperf.folder','/project/trainperf-runs/20261231-200200-6d5201a2','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "tags" VALUES('trainperf.host','host','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "tags" VALUES('trainperf.label_digest','5d0df776f5dd0504','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "tags" VALUES('mlflow.runName','check: micro_batch_size=8','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "tags" VALUES('no_effect','micro_batch_size: it is the whole batch of a device','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "tags" VALUES('equivalence','same','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "tags" VALUES('trainperf.equivalence','{"verdict": "same", "reason": null, "at_fault": [], "cause": null, "left_out": {}, "gradient_error": 0.0, "weight_error": 0.0, "seconds": 0.03}','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "tags" VALUES('trainperf.summary','{"metric": null, "goal": null, "curve": [], "logs_percent": false, "no_effect": {"micro_batch_size": "it is the whole batch of a device"}, "given": ["precision", "micro_batch_size"], "seed_digest": "8584a731ba3dda90"}','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "tags" VALUES('trainperf.notes','[]','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "tags" VALUES('trainperf.inputs','{"code": {"train.py": "34e850e545ec", "project.py": "6fc8a4b86c61"}, "data": {}}','8612b4fcdb1548f192adaa3e95724fed');
INSERT INTO "tags" VALUES('trainperf.task','quality','f2727442ef294c45957a4949687ca34f');
INSERT INTO "tags" VALUES('hardware','2 x AMD EPYC with bf16','f2727442ef294c45957a4949687ca34f');
INSERT INTO "tags" VALUES('version.python','3.11.7','f2727442ef294c45957a4949687ca34f');
INSERT INTO "tags" VALUES('version.trainperf','0.1.0','f2727442ef294c45957a4949687ca34f');
INSERT INTO "tags" VALUES('version.torch','2.14.1','f2727442ef294c45957a4949687ca34f');
INSERT INTO "tags" VALUES('version.torchvision','0.29.1','f2727442ef294c45957a4949687ca34f');
INSERT INTO "tags" VALUES('version.lightning','2.6.6','f2727442ef294c45957a4949687ca34f');
INSERT INTO "tags" VALUES('version.dali','2.4.0','f2727442ef294c45957a4949687ca34f');
INSERT INTO "tags" VALUES('trainperf.format','1','f2727442ef294c45957a4949687ca34f');
INSERT INTO "tags" VALUES('status','ok','f2727442ef294c45957a4949687ca34f');
INSERT INTO "tags" VALUES('trainperf.trial','20261231-200200-957e3b87','f2727442ef294c45957a4949687ca34f');
INSERT INTO "tags" VALUES('trainperf.folder','/project/trainperf-runs/20261231-200200-957e3b87','f2727442ef294c45957a4949687ca34f');
INSERT INTO "tags" VALUES('trainperf.host','host','f2727442ef294c45957a4949687ca34f');
INSERT INTO "tags" VALUES('trainperf.label_digest','3eab69df3798a997','f2727442ef294c45957a4949687ca34f');
INSERT INTO "tags" VALUES('mlflow.runName','quality: baseline seed=0','f2727442ef294c45957a4949687ca34f');
INSERT INTO "tags" VALUES('trainperf.summary','{"metric": "val/accuracy", "goal": "max", "curve": [[48.0, 0.1373514, 0.7708333], [96.0, 0.1886426, 0.9375], [144.0, 0.2453253, 0.9583333], [192.0, 0.3040605, 1.0], [240.0, 0.373536, 0.9791667], [288.0, 0.4298753, 0.9166667], [336.0, 0.4816405, 0.9166667], [384.0, 0.5278729, 0.9583333], [432.0, 0.600389, 0.9791667], [480.0, 0.6570587, 1.0], [528.0, 0.7149076, 1.0], [576.0, 0.7675181, 1.0], [624.0, 0.8070988, 1.0], [672.0, 0.8488242, 1.0], [720.0, 0.9131571, 1.0], [768.0, 0.9554403, 1.0], [816.0, 0.9927642, 1.0], [864.0, 1.02279, 1.0], [912.0, 1.048584, 1.0], [960.0, 1.074945, 1.0], [1008.0, 1.100087, 1.0], [1056.0, 1.143244, 1.0], [1104.0, 1.171686, 1.0], [1152.0, 1.19708, 1.0], [1200.0, 1.228015, 1.0], [1248.0, 1.259595, 1.0], [1296.0, 1.288235, 1.0], [1344.0, 1.32418, 1.0], [1392.0, 1.351553, 1.0], [1440.0, 1.376734, 1.0], [1488.0, 1.405602, 1.0], [1536.0, 1.446867, 1.0], [1584.0, 1.500829, 1.0], [1632.0, 1.539703, 1.0], [1680.0, 1.568287, 1.0], [1728.0, 1.60765, 1.0], [1776.0, 1.647844, 1.0], [1824.0, 1.69719, 1.0], [1872.0, 1.73397, 1.0], [1920.0, 1.761806, 1.0], [1968.0, 1.788278, 1.0], [2016.0, 1.82511, 1.0], [2064.0, 1.856738, 1.0], [2112.0, 1.882965, 1.0], [2120.0, 1.891041, 1.0]], "logs_percent": false, "no_effect": {}, "given": ["precision", "micro_batch_size"], "seed_digest": "8584a731ba3dda90"}','f2727442ef294c45957a4949687ca34f');
INSERT INTO "tags" VALUES('trainperf.notes','[]','f2727442ef294c45957a4949687ca34f');
INSERT INTO "tags" VALUES('trainperf.inputs','{"code": {"train.py": "34e850e545ec", "project.py": "6fc8a4b86c61"}, "data": {}}','f2727442ef294c45957a4949687ca34f');
INSERT INTO "tags" VALUES('trainperf.task','quality','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "tags" VALUES('hardware','2 x AMD EPYC with bf16','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "tags" VALUES('version.python','3.11.7','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "tags" VALUES('version.trainperf','0.1.0','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "tags" VALUES('version.torch','2.14.1','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "tags" VALUES('version.torchvision','0.29.1','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "tags" VALUES('version.lightning','2.6.6','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "tags" VALUES('version.dali','2.4.0','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "tags" VALUES('trainperf.format','1','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "tags" VALUES('status','ok','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "tags" VALUES('trainperf.trial','20261231-200203-008a6c2a','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "tags" VALUES('trainperf.folder','/project/trainperf-runs/20261231-200203-008a6c2a','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "tags" VALUES('trainperf.host','host','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "tags" VALUES('trainperf.label_digest','b267aa523abc06c7','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "tags" VALUES('mlflow.runName','quality: micro_batch_size=8 seed=0','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "tags" VALUES('no_effect','micro_batch_size: it is the whole batch of a device','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "tags" VALUES('trainperf.summary','{"metric": "val/accuracy", "goal": "max", "curve": [[48.0, 0.08511509, 0.7708333], [96.0, 0.09451262, 0.9375], [144.0, 0.1028634, 0.9583333], [192.0, 0.1124399, 1.0], [240.0, 0.1205358, 0.9791667], [288.0, 0.1303854, 0.9166667], [336.0, 0.1379251, 0.9166667], [384.0, 0.1453334, 0.9583333], [432.0, 0.1562657, 0.9791667], [480.0, 0.1664334, 1.0], [528.0, 0.176976, 1.0], [576.0, 0.1874179, 1.0], [624.0, 0.1969346, 1.0], [672.0, 0.207288, 1.0], [720.0, 0.2164277, 1.0], [768.0, 0.2254619, 1.0], [816.0, 0.2335409, 1.0], [864.0, 0.2410002, 1.0], [912.0, 0.2500161, 1.0], [960.0, 0.2594794, 1.0], [1008.0, 0.2674935, 1.0], [1056.0, 0.2754004, 1.0], [1104.0, 0.2831084, 1.0], [1152.0, 0.2906014, 1.0], [1200.0, 0.2979838, 1.0], [1248.0, 0.3058851, 1.0], [1296.0, 0.3143378, 1.0], [1344.0, 0.3213307, 1.0], [1392.0, 0.3283983, 1.0], [1440.0, 0.3365195, 1.0], [1488.0, 0.3454659, 1.0], [1536.0, 0.3544555, 1.0], [1584.0, 0.3641443, 1.0], [1632.0, 0.3749551, 1.0], [1680.0, 0.3853981, 1.0], [1728.0, 0.3952616, 1.0], [1776.0, 0.405964, 1.0], [1824.0, 0.4155773, 1.0], [1872.0, 0.4250128, 1.0], [1920.0, 0.4350472, 1.0], [1968.0, 0.4452676, 1.0], [2016.0, 0.4538288, 1.0], [2064.0, 0.4657809, 1.0], [2112.0, 0.4776571, 1.0], [2120.0, 0.4797902, 1.0]], "logs_percent": false, "no_effect": {"micro_batch_size": "it is the whole batch of a device"}, "given": ["precision", "micro_batch_size"], "seed_digest": "8584a731ba3dda90"}','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "tags" VALUES('trainperf.notes','[]','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "tags" VALUES('trainperf.inputs','{"code": {"train.py": "34e850e545ec", "project.py": "6fc8a4b86c61"}, "data": {}}','f906372f2b80422cadb7ffe082fc9e94');
INSERT INTO "tags" VALUES('trainperf.task','bench','caa96a994c984b4985049f9856934f2c');
INSERT INTO "tags" VALUES('hardware','2 x AMD EPYC with bf16','caa96a994c984b4985049f9856934f2c');
INSERT INTO "tags" VALUES('version.python','3.11.7','caa96a994c984b4985049f9856934f2c');
INSERT INTO "tags" VALUES('version.trainperf','0.1.0','caa96a994c984b4985049f9856934f2c');
INSERT INTO "tags" VALUES('version.torch','2.14.1','caa96a994c984b4985049f9856934f2c');
INSERT INTO "tags" VALUES('version.torchvision','0.29.1','caa96a994c984b4985049f9856934f2c');
INSERT INTO "tags" VALUES('version.lightning','2.6.6','caa96a994c984b4985049f9856934f2c');
INSERT INTO "tags" VALUES('version.dali','2.4.0','caa96a994c984b4985049f9856934f2c');
INSERT INTO "tags" VALUES('trainperf.format','1','caa96a994c984b4985049f9856934f2c');
INSERT INTO "tags" VALUES('status','ok','caa96a994c984b4985049f9856934f2c');
INSERT INTO "tags" VALUES('trainperf.trial','20261231-200212-75f2116d','caa96a994c984b4985049f9856934f2c');
INSERT INTO "tags" VALUES('trainperf.folder','/project/trainperf-runs/20261231-200212-75f2116d','caa96a994c984b4985049f9856934f2c');
INSERT INTO "tags" VALUES('trainperf.host','host','caa96a994c984b4985049f9856934f2c');
INSERT INTO "tags" VALUES('trainperf.label_digest','df1912786a100838','caa96a994c984b4985049f9856934f2c');
INSERT INTO "tags" VALUES('mlflow.runName','bench: baseline','caa96a994c984b4985049f9856934f2c');
INSERT INTO "tags" VALUES('trainperf.summary','{"metric": "val/accuracy", "goal": "max", "curve": [[24.0, 0.08412282, 0.5625]], "logs_percent": false, "no_effect": {}, "given": ["precision", "micro_batch_size"], "seed_digest": "8584a731ba3dda90"}','caa96a994c984b4985049f9856934f2c');
INSERT INTO "tags" VALUES('trainperf.notes','[]','caa96a994c984b4985049f9856934f2c');
INSERT INTO "tags" VALUES('trainperf.inputs','{"code": {"train.py": "34e850e545ec", "project.py": "6fc8a4b86c61"}, "data": {}}','caa96a994c984b4985049f9856934f2c');
INSERT INTO "tags" VALUES('trainperf.task','bench','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "tags" VALUES('hardware','2 x AMD EPYC with bf16','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "tags" VALUES('version.python','3.11.7','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "tags" VALUES('version.trainperf','0.1.0','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "tags" VALUES('version.torch','2.14.1','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "tags" VALUES('version.torchvision','0.29.1','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "tags" VALUES('version.lightning','2.6.6','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "tags" VALUES('version.dali','2.4.0','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "tags" VALUES('trainperf.format','1','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "tags" VALUES('status','ok','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "tags" VALUES('trainperf.trial','20261231-200212-70a4eded','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "tags" VALUES('trainperf.folder','/project/trainperf-runs/20261231-200212-70a4eded','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "tags" VALUES('trainperf.host','host','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "tags" VALUES('trainperf.label_digest','f847ba4f0f19c34b','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "tags" VALUES('mlflow.runName','bench: micro_batch_size=8','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "tags" VALUES('no_effect','micro_batch_size: it is the whole batch of a device','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "tags" VALUES('trainperf.summary','{"metric": "val/accuracy", "goal": "max", "curve": [[24.0, 0.1120075, 0.5625]], "logs_percent": false, "no_effect": {"micro_batch_size": "it is the whole batch of a device"}, "given": ["precision", "micro_batch_size"], "seed_digest": "8584a731ba3dda90"}','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "tags" VALUES('trainperf.notes','[]','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "tags" VALUES('trainperf.inputs','{"code": {"train.py": "34e850e545ec", "project.py": "6fc8a4b86c61"}, "data": {}}','397b758c287840dfb04bc8eb346d3b03');
INSERT INTO "tags" VALUES('trainperf.task','train','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "tags" VALUES('hardware','2 x AMD EPYC with bf16','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "tags" VALUES('version.python','3.11.7','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "tags" VALUES('version.trainperf','0.1.0','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "tags" VALUES('version.torch','2.14.1','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "tags" VALUES('version.torchvision','0.29.1','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "tags" VALUES('version.lightning','2.6.6','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "tags" VALUES('version.dali','2.4.0','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "tags" VALUES('trainperf.format','1','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "tags" VALUES('status','running','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "tags" VALUES('trainperf.trial','20261231-200245-f11cb199','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "tags" VALUES('trainperf.folder','/project/trainperf-runs/20261231-200245-f11cb199','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "tags" VALUES('trainperf.host','host','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "tags" VALUES('trainperf.label_digest','1faa4b2d3b50f495','0a9ada23e4ab4e1a822a8d5eed75e4f0');
INSERT INTO "tags" VALUES('mlflow.runName','train.py baseline','0a9ada23e4ab4e1a822a8d5eed75e4f0');
CREATE TABLE "trace_info" (
	request_id VARCHAR(50) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	timestamp_ms BIGINT NOT NULL, 
	execution_time_ms BIGINT, 
	status VARCHAR(50) NOT NULL, 
	client_request_id VARCHAR(50), 
	request_preview VARCHAR(1000), 
	response_preview VARCHAR(1000), 
	db_payload_generation INTEGER DEFAULT '0' NOT NULL, trace_name VARCHAR(4096), session_id VARCHAR(250), input_tokens BIGINT, output_tokens BIGINT, total_tokens BIGINT, cache_read_input_tokens BIGINT, cache_creation_input_tokens BIGINT, cache_creation_input_tokens_above_1hr BIGINT, input_cost FLOAT, output_cost FLOAT, total_cost FLOAT, 
	CONSTRAINT trace_info_pk PRIMARY KEY (request_id), 
	CONSTRAINT fk_trace_info_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id) ON DELETE CASCADE
);
CREATE TABLE trace_metrics (
	request_id VARCHAR(50) NOT NULL, 
	"key" VARCHAR(250) NOT NULL, 
	value FLOAT, 
	CONSTRAINT trace_metrics_pk PRIMARY KEY (request_id, "key"), 
	CONSTRAINT fk_trace_metrics_request_id FOREIGN KEY(request_id) REFERENCES trace_info (request_id) ON DELETE CASCADE
);
CREATE TABLE "trace_request_metadata" (
	"key" VARCHAR(250) NOT NULL, 
	value VARCHAR(8000), 
	request_id VARCHAR(50) NOT NULL, 
	CONSTRAINT trace_request_metadata_pk PRIMARY KEY ("key", request_id), 
	CONSTRAINT fk_trace_request_metadata_request_id FOREIGN KEY(request_id) REFERENCES trace_info (request_id) ON DELETE CASCADE
);
CREATE TABLE "trace_tags" (
	"key" VARCHAR(250) NOT NULL, 
	value VARCHAR(8000), 
	request_id VARCHAR(50) NOT NULL, 
	CONSTRAINT trace_tag_pk PRIMARY KEY ("key", request_id), 
	CONSTRAINT fk_trace_tags_request_id FOREIGN KEY(request_id) REFERENCES trace_info (request_id) ON DELETE CASCADE
);
CREATE TABLE webhook_events (
	webhook_id VARCHAR(256) NOT NULL, 
	entity VARCHAR(50) NOT NULL, 
	action VARCHAR(50) NOT NULL, 
	CONSTRAINT webhook_event_pk PRIMARY KEY (webhook_id, entity, action), 
	FOREIGN KEY(webhook_id) REFERENCES webhooks (webhook_id) ON DELETE cascade
);
CREATE TABLE "webhooks" (
	webhook_id VARCHAR(256) NOT NULL, 
	name VARCHAR(256) NOT NULL, 
	description VARCHAR(1000), 
	url VARCHAR(500) NOT NULL, 
	status VARCHAR(20) DEFAULT 'ACTIVE' NOT NULL, 
	secret VARCHAR(1000), 
	creation_timestamp BIGINT, 
	last_updated_timestamp BIGINT, 
	deleted_timestamp BIGINT, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT webhook_pk PRIMARY KEY (webhook_id)
);
CREATE TABLE workspaces (
	name VARCHAR(63) NOT NULL, 
	description TEXT, 
	default_artifact_root TEXT, trace_archival_location TEXT, trace_archival_retention VARCHAR(32), 
	CONSTRAINT workspaces_pk PRIMARY KEY (name)
);
INSERT INTO "workspaces" VALUES('default','Default workspace for legacy resources',NULL,NULL,NULL);
CREATE INDEX index_metrics_run_uuid ON metrics (run_uuid);
CREATE INDEX index_latest_metrics_run_uuid ON latest_metrics (run_uuid);
CREATE INDEX index_inputs_destination_type_destination_id_source_type ON inputs (destination_type, destination_id, source_type);
CREATE INDEX index_inputs_input_uuid ON inputs (input_uuid);
CREATE INDEX index_params_run_uuid ON params (run_uuid);
CREATE INDEX index_trace_tags_request_id ON trace_tags (request_id);
CREATE INDEX index_trace_request_metadata_request_id ON trace_request_metadata (request_id);
CREATE INDEX index_tags_run_uuid ON tags (run_uuid);
CREATE INDEX index_datasets_experiment_id_dataset_source_type ON datasets (experiment_id, dataset_source_type);
CREATE INDEX index_datasets_dataset_uuid ON datasets (dataset_uuid);
CREATE INDEX index_logged_model_metrics_model_id ON logged_model_metrics (model_id);
CREATE INDEX index_entity_associations_association_id ON entity_associations (association_id);
CREATE INDEX index_entity_associations_reverse_lookup ON entity_associations (destination_type, destination_id, source_type, source_id);
CREATE INDEX idx_webhook_events_entity ON webhook_events (entity);
CREATE INDEX idx_webhook_events_action ON webhook_events (action);
CREATE INDEX idx_webhook_events_entity_action ON webhook_events (entity, action);
CREATE UNIQUE INDEX index_scorers_experiment_id_scorer_name ON scorers (experiment_id, scorer_name);
CREATE INDEX index_scorer_versions_scorer_id ON scorer_versions (scorer_id);
CREATE INDEX index_evaluation_dataset_tags_dataset_id ON evaluation_dataset_tags (dataset_id);
CREATE INDEX index_evaluation_dataset_records_dataset_id ON evaluation_dataset_records (dataset_id);
CREATE INDEX index_endpoint_model_mappings_endpoint_id ON endpoint_model_mappings (endpoint_id);
CREATE INDEX index_endpoint_model_mappings_model_definition_id ON endpoint_model_mappings (model_definition_id);
CREATE INDEX index_endpoint_tags_endpoint_id ON endpoint_tags (endpoint_id);
CREATE INDEX index_trace_metrics_request_id ON trace_metrics (request_id);
CREATE UNIQUE INDEX unique_endpoint_model_linkage_mapping ON endpoint_model_mappings (endpoint_id, model_definition_id, linkage_type);
CREATE INDEX index_span_metrics_trace_id_span_id ON span_metrics (trace_id, span_id);
CREATE INDEX index_evaluation_datasets_name ON evaluation_datasets (name);
CREATE INDEX index_evaluation_datasets_created_time ON evaluation_datasets (created_time);
CREATE INDEX idx_webhooks_status ON webhooks (status);
CREATE INDEX idx_webhooks_name ON webhooks (name);
CREATE TRIGGER prevent_secrets_aad_mutation
BEFORE UPDATE ON secrets
FOR EACH ROW
WHEN OLD.secret_id != NEW.secret_id OR OLD.secret_name != NEW.secret_name
BEGIN
    SELECT RAISE(ABORT, 'secret_id and secret_name are immutable (used as AAD in encryption)');
END;
CREATE INDEX index_model_definitions_provider ON model_definitions (provider);
CREATE INDEX index_model_definitions_secret_id ON model_definitions (secret_id);
CREATE INDEX index_jobs_name_status_creation_time ON jobs (job_name, workspace, status, creation_time);
CREATE INDEX idx_experiments_workspace ON experiments (workspace);
CREATE INDEX idx_registered_models_workspace ON registered_models (workspace);
CREATE INDEX idx_experiments_workspace_creation_time ON experiments (workspace, creation_time);
CREATE INDEX idx_evaluation_datasets_workspace ON evaluation_datasets (workspace);
CREATE INDEX idx_webhooks_workspace ON webhooks (workspace);
CREATE INDEX idx_secrets_workspace ON secrets (workspace);
CREATE INDEX idx_endpoints_workspace ON endpoints (workspace);
CREATE INDEX idx_model_definitions_workspace ON model_definitions (workspace);
CREATE INDEX idx_budget_policies_workspace ON budget_policies (workspace);
CREATE INDEX index_issues_experiment_id ON issues (experiment_id);
CREATE INDEX index_issues_source_run_id ON issues (source_run_id);
CREATE INDEX index_issues_status ON issues (status);
CREATE INDEX index_metrics_run_uuid_key_step ON metrics (run_uuid, "key", step);
CREATE INDEX idx_guardrails_workspace ON guardrails (workspace);
CREATE INDEX idx_guardrails_scorer ON guardrails (scorer_id, scorer_version);
CREATE INDEX idx_guardrail_configs_endpoint_id ON guardrail_configs (endpoint_id);
CREATE INDEX idx_guardrail_configs_guardrail_id ON guardrail_configs (guardrail_id);
CREATE INDEX idx_model_version_tags_workspace_name_version ON model_version_tags (workspace, name, version);
CREATE INDEX idx_registered_model_tags_workspace_name ON registered_model_tags (workspace, name);
CREATE INDEX index_label_schemas_experiment_id ON label_schemas (experiment_id);
CREATE INDEX index_review_queues_experiment_id ON review_queues (experiment_id);
CREATE INDEX index_review_queue_users_user_id ON review_queue_users (user_id);
CREATE INDEX index_review_queue_items_queue_id_status ON review_queue_items (queue_id, status);
CREATE INDEX index_review_queue_items_item_id ON review_queue_items (item_id);
CREATE INDEX index_review_queue_label_schemas_schema_id ON review_queue_label_schemas (schema_id);
CREATE INDEX idx_mcp_server_versions_latest ON mcp_server_versions (workspace, name, status, version_major DESC, version_minor DESC, version_patch DESC);
CREATE INDEX ix_mcp_access_endpoints_server_name ON mcp_access_endpoints (workspace, server_name);
CREATE INDEX ix_mcp_access_endpoints_version ON mcp_access_endpoints (workspace, server_name, server_version);
CREATE INDEX ix_mcp_access_endpoints_alias ON mcp_access_endpoints (workspace, server_name, server_alias);
CREATE INDEX idx_budget_policies_target_value ON budget_policies (target_value);
CREATE INDEX index_trace_info_experiment_id_timestamp_ms ON trace_info (experiment_id, timestamp_ms);
CREATE INDEX index_trace_info_timestamp_ms_request_id ON trace_info (timestamp_ms, request_id);
CREATE INDEX index_assessments_assessment_type ON assessments (assessment_type);
CREATE INDEX index_assessments_run_id_created_timestamp ON assessments (run_id, created_timestamp);
CREATE INDEX index_assessments_last_updated_timestamp ON assessments (last_updated_timestamp);
CREATE INDEX index_assessments_trace_id_created_timestamp ON assessments (trace_id, created_timestamp);
CREATE INDEX index_spans_experiment_id_duration ON spans (experiment_id, duration_ns);
CREATE INDEX index_spans_experiment_id_start_time ON spans (experiment_id, start_time_unix_nano);
CREATE INDEX index_spans_experiment_id_status_type ON spans (experiment_id, status, type);
CREATE INDEX index_spans_experiment_id_type_status ON spans (experiment_id, type, status);
CREATE INDEX index_trace_info_experiment_id_session_id ON trace_info (experiment_id, session_id);
CREATE INDEX idx_trace_rollups_lookup ON sql_trace_metric_daily_rollups (experiment_id, rollup_day, metric_name, grouping_set, trace_status);
CREATE INDEX idx_span_cost_rollups_lookup ON sql_span_cost_daily_rollups (experiment_id, rollup_day, metric_name, grouping_set, model_name, model_provider);
CREATE INDEX idx_assessment_rollups_lookup ON sql_assessment_daily_rollups (experiment_id, rollup_day, metric_name, grouping_set);
CREATE INDEX idx_spans_cost_trace_time_cover ON spans (trace_id, start_time_unix_nano);
CREATE INDEX idx_spans_cost_exp_time_cover ON spans (experiment_id, start_time_unix_nano);
CREATE INDEX idx_assessments_exp_trace_ts ON assessments (experiment_id, trace_timestamp_ms);
CREATE INDEX idx_assessments_exp_trace_ts_name ON assessments (experiment_id, trace_timestamp_ms, name);
CREATE INDEX idx_assessments_exp_name_valid ON assessments (experiment_id, name, valid);
CREATE INDEX index_job_locks_job_id ON job_locks (job_id);
CREATE INDEX index_jobs_status_lease_expires_at ON jobs (status, lease_expires_at);
CREATE INDEX ix_skill_versions_latest_lookup ON skill_versions (workspace, organization, name, status, version);
CREATE INDEX ix_skill_versions_digest ON skill_versions (workspace, organization, name, digest);
CREATE INDEX index_issues_experiment_last_seen ON issues (experiment_id, last_seen_timestamp);
CREATE INDEX index_issues_experiment_updated ON issues (experiment_id, last_updated_timestamp);
CREATE INDEX index_issue_categories_hash ON issue_categories (category_hash);
COMMIT;
